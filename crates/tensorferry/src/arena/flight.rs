//! The send fence.
//!
//! A send queues its copies on the caller's stream, has that stream set a word of shared memory,
//! and returns. A staged send has a thread set it instead. Until the word is set the send is in flight, and keeps its sources and its blocks.
//! Later calls land finished sends. So does the janitor, which also notices when a fault means
//! that they never will finish.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::{Group, Hold};
use crate::cuda::{Bound, Gpu, Stream};
use crate::os::Guarded;
use crate::shared::{Fence, FenceState, MemberId, Space};
use crate::testing::{Mechanism, kill_point, without};
use crate::{Result, Wait, wait};

/// The fence of one message's tensors on one stream.
#[derive(Clone)]
pub(crate) struct SendFence {
    pub hold: Arc<Hold>,
    address: usize,
    sender: MemberId,
    pub gpu: &'static Gpu,
    pub stream: Stream,
}

struct Flight {
    fence: SendFence,
    _cargo: Box<dyn Send>,
}

static FLIGHTS: Guarded<VecDeque<Flight>> = Guarded::new(VecDeque::new());
static ANY: AtomicBool = AtomicBool::new(false);
/// Once set, nothing will wait for a send later, so each waits for itself.
pub(super) static EXITING: AtomicBool = AtomicBool::new(false);

impl SendFence {
    pub fn new(group: &Group, gpu: &'static Gpu, stream: Stream, wait: &Wait<'_>) -> Result<Self> {
        let fence = Self::with_manifest(group, gpu, stream, &[], wait)?;
        fence.hold.pin(gpu, wait)?;
        Ok(fence)
    }

    /// With a manifest, which follows it in its block, the fence is a staged send's.
    pub fn with_manifest(
        group: &Group,
        gpu: &'static Gpu,
        stream: Stream,
        manifest: &[u8],
        wait: &Wait<'_>,
    ) -> Result<Self> {
        let (hold, span) = group.allocate(Space::FENCE, size_of::<Fence>() + manifest.len(), wait)?.into_parts();
        // SAFETY: the block has room for both, and nobody else knows of it.
        unsafe { ((span.address + size_of::<Fence>()) as *mut u8).copy_from(manifest.as_ptr(), manifest.len()) };
        let fence = Self { hold: Arc::new(hold), address: span.address, sender: group.member.seat()?, gpu, stream };
        fence.shared().arm(fence.sender, !manifest.is_empty());
        Ok(fence)
    }

    fn shared(&self) -> &Fence {
        // SAFETY: the block is held and mapped, and a fence consists of atomics.
        unsafe { &*(self.address as *const Fence) }
    }

    fn is_pending(&self) -> bool {
        self.shared().state() == FenceState::Pending
    }

    /// Has the stream set the fence after the work queued so far, and keeps `cargo` until then.
    pub fn launch(&self, bound: &Bound, cargo: Box<dyn Send>) -> Result<()> {
        let Some(cargo) = self.unless_removed(cargo) else { return Ok(()) };
        kill_point("queued GPU copies");
        // SAFETY: the flight keeps the pinned block until the stream has written it, or is dead.
        let signalled = unsafe { bound.signal(self.address, FenceState::Passed as u32, self.stream) };
        if signalled.is_err() || EXITING.load(Relaxed) {
            return signalled.and(bound.synchronise(self.stream));
        }
        self.take_off(cargo);
        Ok(())
    }

    /// Keeps `cargo` until a thread of this process has called [`Self::conclude`].
    pub fn keep(&self, cargo: Box<dyn Send>, wait: &Wait<'_>) -> Result<()> {
        let Some(cargo) = self.unless_removed(cargo) else { return Ok(()) };
        self.take_off(cargo);
        if EXITING.load(Relaxed) { land_all(&wait.unlimited()) } else { Ok(()) }
    }

    /// Gives `cargo` back, except in a test that removes the fence.
    fn unless_removed(&self, cargo: Box<dyn Send>) -> Option<Box<dyn Send>> {
        if !without(Mechanism::SendFence) {
            return Some(cargo);
        }
        self.shared().set(FenceState::Passed);
        std::mem::forget(cargo);
        None
    }

    fn take_off(&self, cargo: Box<dyn Send>) {
        FLIGHTS.with(|flights| {
            flights.push_back(Flight { fence: self.clone(), _cargo: cargo });
            ANY.store(true, Relaxed);
        });
    }

    pub fn conclude(&self, has_arrived: bool) {
        self.shared().set(if has_arrived { FenceState::Passed } else { FenceState::Lost });
    }
}

/// Gives up on the sends of a faulted context, and lets go of all that have ended, in any order.
pub(super) fn inspect() {
    let pending: Vec<_> = FLIGHTS.with(|flights| {
        flights.iter().map(|flight| &flight.fence).filter(|fence| fence.is_pending()).cloned().collect()
    });
    for fences in
        pending.chunk_by(|one, next| one.gpu.index == next.gpu.index).filter(|fences| fences[0].gpu.has_faulted())
    {
        fences.iter().for_each(|fence| fence.shared().abandon(fence.sender));
    }
    let _landed: VecDeque<_> = FLIGHTS.with(|flights| {
        let (pending, landed) = flights.drain(..).partition(|flight| flight.fence.is_pending());
        *flights = pending;
        ANY.store(!flights.is_empty(), Relaxed);
        landed
    });
}

/// Lets go of the oldest sends, as far as they have finished.
#[inline]
pub(super) fn land() {
    if ANY.load(Relaxed) {
        let _landed: Vec<_> = FLIGHTS.with(|flights| {
            let finished = flights.iter().take_while(|flight| !flight.fence.is_pending()).count();
            ANY.store(finished < flights.len(), Relaxed);
            flights.drain(..finished).collect()
        });
    }
}

/// Waits until no send is in flight.
pub(super) fn land_all(wait: &Wait<'_>) -> Result<()> {
    let landed = || {
        land();
        !ANY.load(Relaxed)
    };
    while !landed() {
        let slice = wait.slice()?;
        wait.detached(|| wait::poll(slice, landed));
    }
    Ok(())
}

/// Waits for the GPU copies of every message that this process has sent, and makes later sends do the same.
///
/// A process that ends through `exit` or by returning from `main` does this by itself. One that
/// leaves through `_exit` must call it first, or its last CUDA messages may be lost.
pub fn finish_sends(wait: &Wait<'_>) -> Result<()> {
    EXITING.store(true, Relaxed);
    land_all(wait)
}

/// In a forked child, where the sends are the parent's.
pub(super) fn clear() {
    FLIGHTS.with(|flights| std::mem::forget(std::mem::take(flights)));
    ANY.store(false, Relaxed);
}
