//! Packing many tensors at once, which is faster than one by one: on several threads, or in few launches.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::copy::threads_for;
use super::snapshot::detach_if_long;
use super::{Layout, Plan, Tensor};
use crate::cuda::{Bound, Gpu, Stream};
use crate::{Result, Wait};

/// Copies that are yet to be made, all on the host or all on one GPU.
#[derive(Default)]
pub(crate) struct Batch {
    /// Each plan, its destination and source, and how many of the destination's leading bytes have pages.
    copies: SmallVec<[(Plan, usize, usize, usize); 1]>,
    bytes: usize,
}

impl Batch {
    pub fn with_capacity(count: usize) -> Self {
        Self { copies: SmallVec::with_capacity(count), bytes: 0 }
    }

    /// Adds a copy of `source` to `to`, in the layout `packed`. On the host, the first `warm` bytes there have pages.
    pub fn add(&mut self, source: &Tensor, packed: &Layout, to: usize, warm: usize) {
        if packed.nbytes() > 0 {
            self.copies.push((Plan::new(source.layout(), packed), to, source.data_ptr() as usize, warm));
            self.bytes += packed.nbytes();
        }
    }

    /// Makes copies on the host.
    ///
    /// # Safety
    /// The sources must be alive, and each destination writable for its packed size and used by nothing else.
    #[inline]
    pub unsafe fn execute(&self, wait: &Wait<'_>) {
        if self.copies.is_empty() {
            return;
        }
        let (next, threads) = (AtomicUsize::new(0), threads_for(self.bytes));
        // SAFETY: the caller's promise.
        let fill = |(plan, to, from, warm): &(Plan, _, _, _)| unsafe {
            plan.clone().part_of(self.bytes).fill(*to, *from, *warm)
        };
        // The others are large enough to have threads of their own.
        let is_short = |copy: &&(Plan, _, _, _)| threads_for(copy.0.len()) == 1;
        let work =
            || std::iter::from_fn(|| self.copies.get(next.fetch_add(1, Relaxed))).filter(is_short).for_each(fill);
        detach_if_long(self.bytes, wait, || {
            if threads == 1 || self.copies.len() == 1 {
                return self.copies.iter().for_each(fill);
            }
            std::thread::scope(|scope| {
                // A thread that cannot be started leaves its share to the others.
                (1..threads).for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, work)));
                work();
            });
            self.copies.iter().filter(|copy| !is_short(copy)).for_each(fill);
        });
    }

    /// Queues copies on a stream of the bound GPU. Only a batch of one packed tensor may have a side on the host.
    ///
    /// # Safety
    /// As for [`Self::execute`], until the stream has passed them.
    pub unsafe fn enqueue(&self, bound: &Bound, stream: Stream) -> Result<()> {
        let mut runs = SmallVec::<[_; 1]>::with_capacity(self.copies.len());
        // SAFETY: the caller's promise.
        unsafe {
            for (plan, to, from, _) in &self.copies {
                match plan.dims.as_slice() {
                    [] => runs.push([*to, *from, plan.run]),
                    dims => bound.gather(*to, *from, plan.run, dims, stream)?,
                }
            }
            bound.copy_all(&runs, stream)
        }
    }

    /// As [`Self::enqueue`], and waits for them. It fails during a graph capture on that stream.
    ///
    /// # Safety
    /// As for [`Self::execute`].
    pub unsafe fn run_on(&self, gpu: &'static Gpu, stream: Stream, wait: &Wait<'_>) -> Result<()> {
        wait.detached(|| {
            let bound = gpu.bind()?;
            bound.refuse_capture(stream)?;
            // SAFETY: the caller's promise.
            unsafe { self.enqueue(&bound, stream) }.and(bound.synchronise(stream))
        })
    }
}
