//! The thread that brings staged shipments from the GPU to the host, each once its snapshots are taken.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use rustc_hash::FxHashSet;

use crate::arena::{Hold, PrivateBlock, SendFence};
use crate::cuda::Event;
use crate::error::During;
use crate::os::Guarded;
use crate::tensor::{Direction, Piece, relay};
use crate::{Result, wait};

/// How long the courier polls the shipments that it has before it looks for new ones.
const ROUND: Duration = Duration::from_millis(2);

pub(super) struct Job {
    /// Follows the snapshots on the sender's stream.
    pub packed: Option<Event>,
    pub scratch: PrivateBlock,
    pub len: usize,
    /// The block, its address, and how many of its leading bytes have pages.
    pub host: (Arc<Hold>, usize, usize),
    pub fence: SendFence,
}

pub(super) fn dispatch(job: Job) -> Result<()> {
    static COURIER: Guarded<Option<Sender<Job>>> = Guarded::new(None);
    COURIER.with(|courier| {
        if courier.is_none() {
            let (sender, jobs) = channel();
            if let Err(error) = std::thread::Builder::new().name("tensorferry".into()).spawn(|| work(jobs)) {
                // Its stream may still write to the scratch block.
                std::mem::forget(job.scratch);
                return Err(error).during("start a thread");
            }
            *courier = Some(sender);
        }
        courier.iter().zip([job]).for_each(|(courier, job)| courier.send(job).expect("the courier never ends"));
        Ok(())
    })
}

/// Streams finish in any order, so one that is slow holds up no other's shipment.
fn work(jobs: Receiver<Job>) {
    while let Ok(first) = jobs.recv() {
        let mut waiting = VecDeque::from([first]);
        while !waiting.is_empty() {
            waiting.extend(jobs.try_iter());
            let ready = Cell::new(None);
            wait::poll(ROUND, || (ready.set(first_ready(&waiting)), ready.get().is_some()).1);
            ready.get().and_then(|index| waiting.remove(index)).into_iter().for_each(Job::deliver);
        }
    }
}

/// Only the oldest shipment of each stream is asked about.
fn first_ready(waiting: &VecDeque<Job>) -> Option<usize> {
    let mut asked = FxHashSet::default();
    waiting.iter().position(|job| {
        asked.insert((job.fence.gpu.index, job.fence.stream)) && job.packed.as_ref().is_none_or(Event::has_ended)
    })
}

impl Job {
    fn deliver(self) {
        let Self { packed, scratch, len, host: (block, address, warm), fence } = self;
        let piece = Piece { offset: 0, on_gpu: scratch.address, len };
        // SAFETY: both blocks have `len` bytes, and the stream has ended its work on them. After a fault, this fails.
        let outcome = unsafe { relay(fence.gpu, address, &[piece], Direction::ToHost { warm }) };
        // First, because a process that is exiting waits for nothing but the fence.
        drop((packed, scratch, block));
        fence.conclude(outcome.is_ok());
    }
}
