//! Packing strided host memory.

use std::ptr::copy_nonoverlapping;

use super::Layout;
use super::caches::{finish_streaming, stream};
use super::layout::Dims;
use crate::os;

/// From this size, a destination would push more out of the caches than its reader would find there.
const STREAM_FROM: usize = 8 << 20;
/// Each thread gets at least this much, which dwarfs the cost of starting it.
const BYTES_PER_THREAD: usize = 2 << 20;
/// About as many as it takes to fill the memory bus.
const MAX_THREADS: usize = 4;
/// A read fault maps this much around it, where a write fault maps one page.
const FAULT_AROUND: usize = 64 << 10;

/// A copy into packed memory: runs of contiguous bytes, visited in the destination's order.
#[derive(Clone)]
pub(crate) struct Plan {
    pub run: usize,
    /// Each dimension's length and its stride in the source, outermost first.
    pub dims: Dims<(usize, isize)>,
    /// Whether to write past the caches.
    streaming: bool,
}

impl Plan {
    /// Plans the copy from `source` to `packed`, which has the same shape.
    pub fn new(source: &Layout, packed: &Layout) -> Self {
        let mut plan = Self::run(source.nbytes());
        if source.nbytes() == 0 || source.strides() == packed.strides() {
            return plan;
        }
        for dim in packed.memory_order().into_iter().filter(|dim| source.shape()[*dim] > 1) {
            let (size, stride) = (source.shape()[dim], source.strides()[dim]);
            match plan.dims.last_mut() {
                Some(outer) if Some(outer.1) == stride.checked_mul(size as isize) => *outer = (outer.0 * size, stride),
                _ => plan.dims.push((size, stride)),
            }
        }
        plan.run = source.dtype().size();
        if let Some((size, _)) = plan.dims.last().filter(|(_, stride)| *stride == plan.run as isize) {
            plan.run *= size;
            plan.dims.pop();
        }
        plan
    }

    pub fn run(len: usize) -> Self {
        Self { run: len, dims: Dims::new(), streaming: len >= STREAM_FROM }
    }

    /// Makes this a part of a copy of `total` bytes.
    pub fn part_of(self, total: usize) -> Self {
        Self { streaming: total >= STREAM_FROM, ..self }
    }

    pub fn len(&self) -> usize {
        self.run * self.dims.iter().map(|(size, _)| size).product::<usize>()
    }

    /// Copies into shared memory whose first `warm` bytes have pages, on several threads if that pays.
    ///
    /// # Safety
    /// `from` must be readable at the source's offsets, and `to` writable for the packed size. They must not overlap.
    pub unsafe fn fill(&self, to: usize, from: usize, warm: usize) {
        let (len, threads) = (self.len(), threads_for(self.len()));
        let (count, stride) = self.dims.first().copied().unwrap_or((self.run, 1));
        let share = count.div_ceil(threads).max(1);
        let work = |first: usize| {
            let mut part = self.clone();
            *part.dims.first_mut().map_or(&mut part.run, |(size, _)| size) = share.min(count - first);
            let offset = first * (len / count);
            // SAFETY: the parts divide the caller's ranges.
            unsafe {
                fault_in(to + offset, part.len(), warm.saturating_sub(offset));
                part.execute(to + offset, from.wrapping_add_signed(first as isize * stride));
            }
        };
        if threads == 1 {
            return (0..count).step_by(share).for_each(work);
        }
        std::thread::scope(|scope| {
            for first in (share..count).step_by(share) {
                if std::thread::Builder::new().spawn_scoped(scope, move || work(first)).is_err() {
                    work(first);
                }
            }
            work(0);
        });
    }

    /// Copies on this thread.
    ///
    /// # Safety
    /// As for [`Self::fill`].
    #[inline]
    pub unsafe fn execute(&self, to: usize, from: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.walk(&self.dims, to as *mut u8, from as *const u8) };
        if self.streaming {
            finish_streaming();
        }
    }

    /// Returns the end of what it wrote.
    unsafe fn walk(&self, dims: &[(usize, isize)], to: *mut u8, from: *const u8) -> *mut u8 {
        // SAFETY: every offset is one of the source's, and the destination is written once, in order.
        unsafe {
            match (dims, self.run) {
                ([], 0) => to,
                ([], run) => {
                    if self.streaming {
                        stream(to, from, run)
                    } else {
                        copy_nonoverlapping(from, to, run)
                    }
                    to.add(run)
                }
                ([dim], 1) => pick::<1>(*dim, to, from),
                ([dim], 2) => pick::<2>(*dim, to, from),
                ([dim], 3) => pick::<3>(*dim, to, from),
                ([dim], 4) => pick::<4>(*dim, to, from),
                ([dim], 6) => pick::<6>(*dim, to, from),
                ([dim], 8) => pick::<8>(*dim, to, from),
                ([dim], 12) => pick::<12>(*dim, to, from),
                ([dim], 16) => pick::<16>(*dim, to, from),
                ([dim], 24) => pick::<24>(*dim, to, from),
                ([dim], 32) => pick::<32>(*dim, to, from),
                ([(size, stride), inner @ ..], _) => {
                    (0..*size as isize).fold(to, |to, index| self.walk(inner, to, from.offset(index * stride)))
                }
            }
        }
    }
}

/// How many threads a copy of `len` bytes is worth.
pub(super) fn threads_for(len: usize) -> usize {
    if len < 2 * BYTES_PER_THREAD { 1 } else { os::cores().min(MAX_THREADS).min(len / BYTES_PER_THREAD) }
}

/// Copies contiguous bytes into shared memory whose first `warm` bytes have pages.
///
/// # Safety
/// `to` must be writable for their length.
pub(crate) unsafe fn copy_bytes(to: usize, bytes: &[u8], warm: usize) {
    // SAFETY: the caller's promise.
    unsafe { Plan::run(bytes.len()).fill(to, bytes.as_ptr() as usize, warm) }
}

/// Maps a destination's pages in bulk: a fault for each would cost several times the copy.
///
/// # Safety
/// The range must be mapped.
pub(super) unsafe fn fault_in(to: usize, len: usize, warm: usize) {
    for offset in (0..warm.min(len)).step_by(FAULT_AROUND) {
        // SAFETY: the caller's promise.
        unsafe { ((to + offset) as *const u8).read_volatile() };
    }
    if len.saturating_sub(warm) >= FAULT_AROUND {
        os::Mapping::populate(to + warm, len - warm);
    }
}

unsafe fn pick<const RUN: usize>((size, stride): (usize, isize), to: *mut u8, from: *const u8) -> *mut u8 {
    // SAFETY: as in `walk`.
    unsafe {
        for index in 0..size {
            copy_nonoverlapping(from.offset(index as isize * stride), to.add(index * RUN), RUN);
        }
        to.add(size * RUN)
    }
}
