//! The send fence.
//!
//! A send queues its copies on the caller's stream, has that stream set a word of shared memory,
//! and returns. Until the word is set the send is in flight, and keeps its sources and its blocks.
//! Later calls land finished sends. So does a thread that lives only while some are in flight,
//! which also notices when a fault means that they never will finish.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Group, Hold};
use crate::cuda::{Gpu, Stream};
use crate::error::During;
use crate::os::{self, Guarded};
use crate::shared::{Fence, FenceState, MemberId, Space};
use crate::testing::{Mechanism, kill_point, without};
use crate::{Result, Wait, wait};

const WATCH_PERIOD: Duration = Duration::from_millis(50);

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

struct Flights {
    list: VecDeque<Flight>,
    watched: bool,
}

static FLIGHTS: Guarded<Flights> = Guarded::new(Flights { list: VecDeque::new(), watched: false });
static ANY: AtomicBool = AtomicBool::new(false);
/// Once set, nothing will wait for a send later, so each waits for itself.
static EXITING: AtomicBool = AtomicBool::new(false);

impl SendFence {
    pub fn new(group: &Group, gpu: &'static Gpu, stream: Stream, wait: &Wait<'_>) -> Result<Self> {
        let (hold, span) = group.allocate(Space::FENCE, size_of::<Fence>(), wait)?.into_parts();
        hold.pin(gpu, wait)?;
        let fence = Self { hold: Arc::new(hold), address: span.address, sender: group.member.seat()?, gpu, stream };
        fence.shared().arm(fence.sender);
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
    pub fn launch(&self, cargo: Box<dyn Send>) -> Result<()> {
        let bound = self.gpu.bind()?;
        if without(Mechanism::SendFence) {
            self.shared().set(FenceState::Passed);
            std::mem::forget(cargo);
            return Ok(());
        }
        kill_point("queued GPU copies");
        // SAFETY: the flight keeps the pinned block until the stream has written it, or is dead.
        let signalled = unsafe { bound.signal(self.address, FenceState::Passed as u32, self.stream) };
        let mut cargo = Some(cargo);
        let launched = signalled.and_then(|()| {
            FLIGHTS.with(|flights| {
                flights.watch()?;
                flights.list.extend(cargo.take().map(|cargo| Flight { fence: self.clone(), _cargo: cargo }));
                ANY.store(true, Relaxed);
                Ok(())
            })
        });
        if launched.is_err() || EXITING.load(Relaxed) { launched.and(bound.synchronise(self.stream)) } else { launched }
    }
}

impl Flights {
    /// Makes sure that the thread is running, and that an exit waits for the sends.
    fn watch(&mut self) -> Result<()> {
        extern "C" fn at_exit() {
            if !EXITING.load(Relaxed) {
                let _ = finish_sends(&Wait::forever());
            }
        }

        static REGISTERED: std::sync::Once = std::sync::Once::new();
        if !self.watched {
            REGISTERED.call_once(|| os::at_exit(at_exit));
            std::thread::Builder::new()
                .name("tensorferry".into())
                .spawn(|| while inspect() {})
                .during("start a thread")?;
            self.watched = true;
        }
        Ok(())
    }
}

/// One round of the thread. Says whether another is needed.
fn inspect() -> bool {
    let fences = || FLIGHTS.with(|flights| flights.list.iter().map(|flight| flight.fence.clone()).collect::<Vec<_>>());
    std::thread::sleep(WATCH_PERIOD);
    let mut verdicts: Vec<(u32, bool)> = Vec::new();
    for fence in fences().iter().filter(|fence| fence.is_pending()) {
        if verdicts.iter().all(|(gpu, _)| *gpu != fence.gpu.index) {
            verdicts.push((fence.gpu.index, fence.gpu.has_faulted()));
        }
        if verdicts.contains(&(fence.gpu.index, true)) {
            fence.shared().abandon(fence.sender);
        }
    }
    let (_landed, watched): (VecDeque<_>, _) = FLIGHTS.with(|flights| {
        let (pending, landed) = flights.list.drain(..).partition(|flight| flight.fence.is_pending());
        flights.list = pending;
        flights.watched = !flights.list.is_empty();
        ANY.store(flights.watched, Relaxed);
        (landed, flights.watched)
    });
    watched
}

/// Lets go of the oldest sends, as far as they have finished.
#[inline]
pub(super) fn land() {
    if ANY.load(Relaxed) {
        let _landed: Vec<_> = FLIGHTS.with(|flights| {
            let finished = flights.list.iter().take_while(|flight| !flight.fence.is_pending()).count();
            ANY.store(finished < flights.list.len(), Relaxed);
            flights.list.drain(..finished).collect()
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

/// In a forked child, where the sends are the parent's and the thread does not exist.
pub(super) fn clear() {
    FLIGHTS.with(|flights| {
        std::mem::forget(std::mem::replace(flights, Flights { list: VecDeque::new(), watched: false }))
    });
    ANY.store(false, Relaxed);
}
