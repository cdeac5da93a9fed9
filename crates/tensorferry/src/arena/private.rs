//! GPU memory that only this process uses, for where it cannot be shared.
//!
//! It is divided by the group's allocator, over a control region that no other process has.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::allocate::{gpu_segment, units_for};
use super::{Group, flight, janitor, parking, table_full};
use crate::cuda::{DeviceMemory, Gpu};
use crate::os::Guarded;
use crate::shared::{Control, Exhausted, Id, Region, SWEEP_PERIOD, Sweep, Swept, Tx, UNIT};
use crate::{Result, Wait};

const SEAT: u32 = Control::KEEPER;

struct Heap {
    control: Region,
    /// By key.
    segments: FxHashMap<u32, DeviceMemory>,
    /// Retired segments. Freeing them would wait for the GPU, so they can be taken back until it is idle.
    idle: Vec<DeviceMemory>,
    /// Whether a [`FreeIdle`] exists.
    will_free: bool,
    swept: Instant,
}

static HEAP: Guarded<Option<Heap>> = Guarded::new(None);
/// Whether anything was ever allocated, and what is now, in bytes.
static EVER_USED: AtomicBool = AtomicBool::new(false);
static USED: AtomicU64 = AtomicU64::new(0);

/// A block that is reused as soon as it is dropped, so no queued work may use it by then.
pub(crate) struct PrivateBlock {
    id: Id,
    pub address: usize,
    len: usize,
}

/// A block that user code can see. Queued GPU work may read it, so dropping it only parks it.
pub(crate) struct Exposed(Option<PrivateBlock>);

impl From<PrivateBlock> for Exposed {
    fn from(block: PrivateBlock) -> Self {
        Self(Some(block))
    }
}

impl Heap {
    fn begin(&self) -> Tx<'_> {
        self.control.begin(SEAT).expect("the mutex is held")
    }

    /// Cuts a block from a segment that there is or, with `grow`, from a new one. Nothing if there is no room.
    fn cut(&mut self, gpu: &'static Gpu, units: u32, grow: Option<bool>) -> Result<Option<PrivateBlock>> {
        let tx = self.control.begin(SEAT).expect("the mutex is held");
        let space = tx.gpu_space(gpu.uuid).map_err(table_full)?;
        let extent = match (tx.find_extent(space, units), grow) {
            (Ok(extent), _) => extent,
            (Err(_), None) => return Ok(None),
            (Err(_), Some(tight)) => {
                let len = gpu_segment(units, tx.heap(space).capacity.get() as usize, tight);
                let idle =
                    self.idle.iter().position(|memory| memory.is_on(gpu) && memory.len() >= units as usize * UNIT);
                let memory = match idle {
                    Some(index) => Some(self.idle.swap_remove(index)),
                    None => DeviceMemory::new(gpu, len)?,
                };
                let Some(memory) = memory else { return Ok(None) };
                let (key, len) = (tx.serial(), memory.len());
                self.segments.insert(key, memory);
                tx.add_segment(space, key, (len / UNIT) as u32).map_err(table_full)?
            }
        };
        let id = tx.cut(extent, units).map_err(table_full)?.id;
        tx.hold(SEAT, id);
        let (base, block) = (self.segments[&tx.segment_of(id).key.get()].base(), tx.descriptor(id));
        let block = PrivateBlock { id, address: base + block.offset.get() as usize * UNIT, len: block.bytes() };
        tx.commit();
        USED.fetch_add(block.len as u64, Relaxed);
        Ok(Some(block))
    }
}

impl PrivateBlock {
    /// `group` is the one whose memory is reported if there is no room.
    pub fn new(group: &Group, gpu: &'static Gpu, len: usize, wait: &Wait<'_>) -> Result<Self> {
        let units = units_for(len)?;
        let cut = |grow| {
            HEAP.with(|heap| match heap {
                Some(heap) => heap.cut(gpu, units, grow),
                None => {
                    janitor::start()?;
                    EVER_USED.store(true, Relaxed);
                    let (control, segments) = (Region::create(0, u64::MAX)?.0, FxHashMap::default());
                    heap.insert(Heap { control, segments, idle: Vec::new(), will_free: false, swept: Instant::now() })
                        .cut(gpu, units, grow)
                }
            })
        };
        if let Some(block) = wait.detached(|| cut(Some(false)))? {
            return Ok(block);
        }
        flight::land_all(wait)?;
        parking::drain_for(parking::PATIENCE, wait);
        if let Some(block) = wait.detached(|| cut(None))? {
            return Ok(block);
        }
        sweep(true);
        parking::drain_for(parking::PATIENCE, wait);
        wait.detached(|| cut(Some(true)))?.ok_or_else(|| group.out_of_memory(Err(gpu), len, Exhausted::Extents, wait))
    }
}

impl Drop for PrivateBlock {
    fn drop(&mut self) {
        HEAP.with(|heap| {
            // A forked child has no heap.
            if let Some(tx) = heap.as_ref().map(Heap::begin) {
                let _always = tx.release(SEAT, self.id);
                tx.commit();
                USED.fetch_sub(self.len as u64, Relaxed);
            }
        });
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        let block = self.0.take().expect("dropped once");
        let len = block.len;
        parking::park_private(Box::new(block), len);
    }
}

/// Retires the segments that have been idle for a while, or with `everything` all that are free.
pub(super) fn sweep(everything: bool) {
    if !EVER_USED.load(Relaxed) {
        return;
    }
    let has_retired = HEAP.with(|heap| {
        let Some(heap) = heap.as_mut().filter(|heap| everything || heap.swept.elapsed() > SWEEP_PERIOD) else {
            return false;
        };
        let mut sweep = if everything { Sweep::of_everything() } else { Sweep::of_idle_memory() };
        while sweep.step(heap.begin(), |_, _| ()) == Swept::Partly {}
        heap.swept = Instant::now();
        let is_live = |key: u32| heap.control.segments.iter().any(|segment| segment.key.get() == key);
        heap.idle.extend(heap.segments.extract_if(|key, _| !is_live(*key)).map(|(_, memory)| memory));
        !heap.idle.is_empty() && !std::mem::replace(&mut heap.will_free, true)
    });
    if has_retired {
        parking::free_when_idle(Box::new(FreeIdle));
    }
}

/// Frees the retired segments when it is dropped.
struct FreeIdle;

impl Drop for FreeIdle {
    fn drop(&mut self) {
        let _idle = HEAP.with(|heap| {
            let heap = heap.as_mut()?;
            heap.will_free = false;
            Some(std::mem::take(&mut heap.idle))
        });
    }
}

/// The bytes in blocks, and in segments.
pub(super) fn bytes() -> (u64, u64) {
    (USED.load(Relaxed), DeviceMemory::total() as u64)
}

/// In a forked child, which cannot use the GPU.
pub(super) fn clear() {
    HEAP.with(|heap| *heap = None);
    USED.store(0, Relaxed);
}
