//! The segments that the keeper keeps alive.

use rustc_hash::FxHashMap;

use crate::os::{self, Handle};
use crate::shared::{Control, Fence, Id, Kind, QueueHeader, Space, Tx, UNIT};

struct Deposit {
    handle: Handle,
    /// Made when the keeper first needs to look inside a host segment.
    mapping: std::cell::OnceCell<Option<os::Mapping>>,
}

#[derive(Default)]
pub(super) struct Vault(FxHashMap<u32, Deposit>);

impl Vault {
    pub fn deposit(&mut self, key: u32, handle: Handle) {
        self.0.entry(key).or_insert(Deposit { handle, mapping: Default::default() });
    }

    pub fn handle(&self, key: u32) -> Option<&Handle> {
        self.0.get(&key).map(|deposit| &deposit.handle)
    }

    /// Closes the handles that are neither in the segment table nor `awaited` there.
    pub fn collect(&mut self, tx: &Tx<'_>, awaited: impl Iterator<Item = u32>) {
        let mut live: Vec<u32> =
            tx.segments.iter().map(|segment| segment.key.get()).filter(|key| *key != 0).chain(awaited).collect();
        live.sort_unstable();
        self.0.retain(|key, _| live.binary_search(key).is_ok());
    }

    /// Frees whole pages of a host segment. If that fails, they merely stay resident.
    pub fn discard(&self, control: &Control, index: u32, pages: std::ops::Range<usize>) {
        if let Some(mapping) = self.mapping(control, index) {
            let _ = mapping.discard(pages);
        }
    }

    fn mapping(&self, control: &Control, index: u32) -> Option<&os::Mapping> {
        let segment = control.segments.get(index as usize).filter(|segment| segment.space().is_host())?;
        let deposit = self.0.get(&segment.key.get())?;
        deposit.mapping.get_or_init(|| os::Mapping::new(&deposit.handle, segment.bytes()).ok()).as_ref()
    }

    pub fn queue(&self, control: &Control, id: Id) -> Option<&QueueHeader> {
        // SAFETY: a header consists of atomics.
        unsafe { self.view(control, id, Kind::Queue, Space::QUEUE) }
    }

    pub fn fence(&self, control: &Control, id: Id) -> Option<&Fence> {
        // SAFETY: a fence consists of atomics.
        unsafe { self.view(control, id, Kind::Block, Space::FENCE) }
    }

    /// The `T` at the start of block `id`, if that block is of this kind and space.
    ///
    /// # Safety
    /// `T` must consist of atomics, and need no more alignment than a block has.
    unsafe fn view<T>(&self, control: &Control, id: Id, kind: Kind, space: Space) -> Option<&T> {
        if !(control.is_id(id) && control.descriptor(id).is(kind) && control.segment_of(id).space() == space) {
            return None;
        }
        let mapping = self.mapping(control, control.descriptor(id).segment.get())?;
        let offset = control.descriptor(id).offset.get() as usize * UNIT;
        // SAFETY: the range is checked to lie in the mapping, and any bytes are a valid `T`.
        (offset + size_of::<T>() <= mapping.len()).then(|| unsafe { &*((mapping.base() + offset) as *const T) })
    }
}
