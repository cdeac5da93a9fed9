//! Copying between a GPU and host memory that is not pinned, through a few small buffers that are.
//!
//! Each lane is a stream, a buffer and a thread. It moves one window at a time, so one lane's copy
//! on the host overlaps another's on the bus. A lane that the driver gives no buffer copies directly.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::Plan;
use super::copy::fault_in;
use crate::Result;
use crate::cuda::{Gpu, Pinning, Stream};
use crate::os::{self, Guarded};

/// Long enough to hide the cost of waiting for it, and short enough to stay in a core's cache.
const WINDOW: usize = 2 << 20;
/// About as many as it takes to fill the bus. With `WINDOW`, this is all that staging pins for a GPU.
const LANES: usize = 6;

/// A run of bytes on the GPU, and where it lies in the host's range.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub offset: usize,
    pub on_gpu: usize,
    pub len: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    ToGpu,
    /// Into memory of which this many leading bytes have pages.
    ToHost {
        warm: usize,
    },
}

struct Lane {
    gpu: &'static Gpu,
    stream: Stream,
    buffer: Option<(Pinning, os::Mapping)>,
}

/// The lanes that nobody is using, and the GPU of each that exists. They last as long as the process.
static LANES_MADE: Guarded<(Vec<Lane>, Vec<u32>)> = Guarded::new((Vec::new(), Vec::new()));

impl Lane {
    /// An idle lane, or a new one; nothing if other threads have them all, or the driver gives no stream.
    fn take(gpu: &'static Gpu) -> Option<Self> {
        LANES_MADE.with(|(idle, made)| {
            if let Some(index) = idle.iter().rposition(|lane| lane.gpu.index == gpu.index) {
                return Some(idle.remove(index));
            }
            if made.iter().filter(|index| **index == gpu.index).count() == LANES {
                return None;
            }
            let stream = gpu.bind().ok()?.new_stream().ok()?;
            let mapping = os::create_memory(WINDOW).and_then(|handle| os::Mapping::new(&handle, WINDOW)).ok();
            let buffer = mapping.and_then(|mapping| Some((Pinning::new(gpu, &mapping).ok()?, mapping)));
            made.push(gpu.index);
            Some(Self { gpu, stream, buffer })
        })
    }

    /// # Safety
    /// As for [`relay`].
    unsafe fn carry(
        &self,
        host: usize,
        window: Range<usize>,
        pieces: &[Piece],
        direction: Direction,
        total: usize,
    ) -> Result<()> {
        let (bound, direct) = (self.gpu.bind()?, host + window.start);
        let near = self.buffer.as_ref().map_or(direct, |(_, mapping)| mapping.base());
        let first = pieces.partition_point(|piece| piece.offset + piece.len <= window.start);
        // SAFETY: each copy lies in the window and in a piece, and the stream has finished them before this returns.
        unsafe {
            match direction {
                Direction::ToGpu if near != direct => Plan::run(window.len()).execute(near, direct),
                Direction::ToGpu => {}
                Direction::ToHost { warm } => fault_in(direct, window.len(), warm.saturating_sub(window.start)),
            }
            let mut pieces =
                pieces[first..].iter().take_while(|piece| piece.offset < window.end).filter(|piece| piece.len > 0);
            let queued = pieces.try_for_each(|piece| {
                let part = piece.offset.max(window.start)..(piece.offset + piece.len).min(window.end);
                let (here, there) = (near + (part.start - window.start), piece.on_gpu + (part.start - piece.offset));
                match direction {
                    Direction::ToGpu => bound.copy(there, here, part.len(), self.stream),
                    Direction::ToHost { .. } => bound.copy(here, there, part.len(), self.stream),
                }
            });
            queued.and(bound.synchronise(self.stream))?;
            if matches!(direction, Direction::ToHost { .. }) && near != direct {
                Plan::run(window.len()).part_of(total).execute(direct, near);
            }
        }
        Ok(())
    }
}

/// Copies `pieces`, which are in order, between `gpu` and the range at `host`, and waits for that.
/// Once the GPU has its own stream, only a fault makes this fail.
///
/// # Safety
/// Both sides must be valid up to the end of the last piece, and no queued work may use them.
/// Towards the host, the gaps between pieces are overwritten.
pub(crate) unsafe fn relay(gpu: &'static Gpu, host: usize, pieces: &[Piece], direction: Direction) -> Result<()> {
    let (total, next) = (pieces.last().map_or(0, |piece| piece.offset + piece.len), AtomicUsize::new(0));
    let windows = || std::iter::repeat_with(|| next.fetch_add(WINDOW, Relaxed)).take_while(|start| *start < total);
    let drive = |lane: &Lane| {
        // SAFETY: the caller's promise.
        windows().try_for_each(|start| unsafe {
            lane.carry(host, start..total.min(start + WINDOW), pieces, direction, total)
        })
    };
    let work = || match Lane::take(gpu) {
        Some(lane) => (drive(&lane), LANES_MADE.with(|(idle, _)| idle.push(lane))).0,
        None => drive(&Lane { gpu, stream: gpu.bind()?.own_stream()?, buffer: None }),
    };
    if total <= WINDOW {
        return work();
    }
    std::thread::scope(|scope| {
        let others = 1..total.div_ceil(WINDOW).min(LANES).min(os::cores().max(2));
        let others: Vec<_> =
            others.filter_map(|_| std::thread::Builder::new().spawn_scoped(scope, work).ok()).collect();
        others.into_iter().fold(work(), |outcome, other| outcome.and(other.join().expect("a lane does not panic")))
    })
}
