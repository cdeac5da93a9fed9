//! The queue: attempts on its log, and the waits between them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::incoming::Preparations;
use super::log::{Found, Log, Popped, Purpose, Pushed};
use super::outgoing::Outgoing;
use super::{Item, Message, Sending, incoming};
use crate::arena::{Group, Hold};
use crate::cuda::Gpu;
use crate::shared::{End, Fence, FenceState, Position, Space};
use crate::{Device, Error, Receipt, Result, Wait, wait};

/// With no keeper to say that its sender has died, a GPU copy that takes this long is given up on.
const ORPHANED_FENCE: Duration = Duration::from_secs(5);
/// A producer that finds the queue full looks away for this many `spin_loop`s at most: a few microseconds.
const PAUSES: u32 = 256;
/// The most messages in a consumer's turn on the GPU, and the pause that ends one: a few context switches.
const TURN: u32 = 48;
const TURN_PAUSE: Duration = Duration::from_micros(600);

/// A first-in, first-out queue for any number of producers and consumers, in any processes of a group.
///
/// A `put` that returned is delivered once, even if its sender is killed. Clones are the same
/// queue; another process gets it in a message or through a [`Ticket`](crate::Ticket).
///
/// ```
/// use tensorferry::{Queue, Sending, Tensor, Wait};
///
/// let queue = Queue::new(0, &Wait::forever())?;
/// let tensor = Tensor::from_vec(vec![1u8, 2, 3], &[3])?;
/// queue.put(b"step 1", &[tensor.into()], Sending::Copy, &Wait::forever())?;
///
/// let mut message = queue.get(&Wait::forever())?;
/// assert_eq!(&*message.body, b"step 1");
/// assert_eq!(message.items.remove(0).into_tensor().unwrap().to_vec::<u8>()?, [1, 2, 3]);
/// # Ok::<(), tensorferry::Error>(())
/// ```
#[derive(Clone)]
pub struct Queue(Arc<Log>);

impl Queue {
    /// A queue in this process's [home group](Group::home) for up to `capacity` messages; zero means no limit.
    pub fn new(capacity: usize, wait: &Wait<'_>) -> Result<Self> {
        let home = Group::home(wait)?;
        Self::in_group(&if home.member.has_keeper() { home } else { Group::home(wait)? }, capacity, wait)
    }

    /// A queue in `group`.
    pub fn in_group(group: &Group, capacity: usize, wait: &Wait<'_>) -> Result<Self> {
        group.do_chores(wait);
        let capacity = u32::try_from(capacity).ok().filter(|capacity| (1..Position::MAX_LEN).contains(capacity));
        Ok(Self(Arc::new(Log::create(group, capacity.unwrap_or(Position::MAX_LEN), wait)?)))
    }

    pub(super) fn over(hold: Hold, wait: &Wait<'_>) -> Result<Self> {
        Ok(Self(Arc::new(Log::over(hold, wait)?)))
    }

    pub(super) fn hold(&self) -> &Hold {
        &self.0.hold
    }

    /// The group whose memory its messages use.
    pub fn group(&self) -> &Group {
        &self.0.hold.group
    }

    /// The number of messages in it.
    pub fn len(&self) -> usize {
        self.0.header().len() as usize
    }

    /// Whether it has no message.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether it has no room.
    pub fn is_full(&self) -> bool {
        self.0.header().len() >= self.0.header().capacity()
    }

    /// Sends `body` and `items`, waiting for room.
    ///
    /// A tensor that is shared on purpose goes by reference. Of any other, a snapshot is taken
    /// before the call returns or, on a GPU, in the order of its stream. After an error nothing was sent.
    pub fn put(&self, body: &[u8], items: &[Item], sending: Sending, wait: &Wait<'_>) -> Result<()> {
        let (group, header) = (self.group(), self.0.header());
        group.do_chores(wait);
        if wait.is_immediate() && self.is_full() {
            return Err(Error::Timeout);
        }
        let mut message = Outgoing::new(group, body);
        message.load(items, sending, wait)?;
        let (mut spare, mut was_full) = (None, false);
        loop {
            match group.retry(wait, || self.0.push(&message.record(), spare.as_ref()))? {
                Pushed::Done => break,
                Pushed::NeedsChunk(len) => spare = Some(group.allocate(Space::QUEUE, len, wait)?.into_parts().0),
                // Watching the head would cost the consumer a cache miss on every message.
                Pushed::Full if !was_full => {
                    was_full = true;
                    (0..(4 * header.capacity()).min(PAUSES)).for_each(|_| std::hint::spin_loop());
                }
                Pushed::Full => {
                    message.stop_borrowing();
                    self.sleep(End::Head, wait, || !self.is_full())?;
                }
            }
        }
        header.moved(End::Tail).notify();
        if was_full && message.uses_gpu() {
            wait.detached(|| self.let_consumers_run());
        }
        Ok(())
    }

    /// Takes the next message, waiting until there is one and its GPU copies have finished.
    ///
    /// After [`Error::Timeout`], [`Error::Interrupted`] or [`Error::Undeliverable`], nothing was taken.
    pub fn get(&self, wait: &Wait<'_>) -> Result<Message> {
        self.get_on(Device::Cpu, wait)
    }

    /// As [`Self::get`], for a consumer that works on `device`. Tensors on GPUs that it can reach arrive
    /// as its own, over their memory and with no context there. [`Tensor::deliver`](crate::Tensor::deliver) brings the rest.
    pub fn get_on(&self, device: Device, wait: &Wait<'_>) -> Result<Message> {
        let mut message = Message::default();
        self.get_into(&mut message, device, wait).map(|()| message)
    }

    /// As [`Self::get_on`], into an empty message, which spares moving one.
    #[doc(hidden)]
    #[inline]
    pub fn get_into(&self, message: &mut Message, device: Device, wait: &Wait<'_>) -> Result<()> {
        let (group, gpu) = (self.group(), device.gpu(wait)?);
        group.do_chores(wait);
        loop {
            match group.retry(wait, || self.0.pop_inline(|record| incoming::open_inline(record, message)))? {
                Found::Taken(opened) => {
                    self.0.header().moved(End::Head).notify();
                    return opened;
                }
                Found::Nothing => self.await_message(wait)?,
                Found::Blocks => {
                    *message = self.get_with_blocks(gpu, wait)?;
                    self.0.brought_gpu_tensor.store(message.items.iter().any(Item::is_on_gpu), Relaxed);
                    return Ok(());
                }
            }
        }
    }

    #[inline(never)]
    fn get_with_blocks(&self, gpu: Option<&'static Gpu>, wait: &Wait<'_>) -> Result<Message> {
        let (group, mut prepared, mut pending_since) = (self.group(), Preparations::new(gpu), None);
        loop {
            match group.retry(wait, || self.0.pop(Purpose::Receive(&prepared)))? {
                Popped::Taken { record, blocks } => {
                    self.0.header().moved(End::Head).notify();
                    return incoming::open(record, blocks, &mut prepared, &wait.unlimited());
                }
                Popped::Lost(_) => {
                    self.0.header().moved(End::Head).notify();
                    return Err(Error::MessageLost);
                }
                Popped::Empty => {
                    prepared.move_on_to(None);
                    self.sleep(End::Tail, wait, || !self.is_empty())?;
                }
                Popped::Pending(fence, head) => {
                    self.await_fence(fence, head, *pending_since.get_or_insert_with(Instant::now), wait)?
                }
                Popped::Unprepared(hold, receipt) => prepared.prepare(hold, wait).map_err(undeliverable(receipt))?,
                Popped::Unlanded(fence, receipt) => {
                    prepared.move_on_to(Some(receipt));
                    prepared.make_room(fence, wait).map_err(undeliverable(receipt))?;
                }
            }
        }
    }

    /// Drops the message that an [`Error::Undeliverable`] named, and says whether it was still there.
    pub fn discard(&self, receipt: Receipt, wait: &Wait<'_>) -> Result<bool> {
        let popped = self.group().retry(wait, || self.0.pop(Purpose::Discard(receipt)))?;
        self.0.header().moved(End::Head).notify();
        Ok(matches!(popped, Popped::Taken { .. }))
    }

    /// The first message of a publication, which stays queued.
    pub(super) fn peek(&self, device: Device, wait: &Wait<'_>) -> Result<Message> {
        let (group, mut prepared) = (self.group(), Preparations::new(device.gpu(wait)?));
        group.do_chores(wait);
        loop {
            match group.retry(wait, || self.0.pop(Purpose::Peek(&prepared)))? {
                Popped::Taken { record, blocks } => return incoming::open(record, blocks, &mut prepared, wait),
                Popped::Unprepared(hold, _) => prepared.prepare(hold, wait)?,
                _ => return Err(Error::Corrupt("a publication has no version")),
            }
        }
    }

    /// How many messages of a publication have been dropped. It takes no lock.
    pub(super) fn dropped(&self) -> u64 {
        self.0.header().passed()
    }

    /// Sleeps one slice, or until `count` messages have been dropped, and says whether they have.
    pub(super) fn await_dropped(&self, count: u64, wait: &Wait<'_>) -> Result<bool> {
        self.sleep(End::Head, wait, || self.dropped() >= count).map(|()| self.dropped() >= count)
    }

    /// Drops every message but the last. Only a queue's one producer may call it.
    pub(super) fn keep_only_newest(&self, wait: &Wait<'_>) -> Result<()> {
        while self.len() > 1 {
            self.discard(Receipt(self.0.header().position(End::Head).count()), wait)?;
        }
        self.0.header().note_passed();
        Ok(())
    }

    /// After a GPU message, the next is often one switch of the GPU away, and being woken would add half as much again.
    fn await_message(&self, wait: &Wait<'_>) -> Result<()> {
        if self.0.brought_gpu_tensor.swap(false, Relaxed) {
            let limit = wait.slice()?.min(wait::GPU_SWITCH);
            wait.detached(|| wait::spin(limit, || !self.is_empty()));
            return Ok(());
        }
        self.sleep(End::Tail, wait, || !self.is_empty())
    }

    /// Sleeps one slice, or until `end` has moved and made `ready` true.
    fn sleep(&self, end: End, wait: &Wait<'_>, ready: impl Fn() -> bool + Sync) -> Result<()> {
        let slice = wait.slice()?;
        wait.detached(|| self.0.header().moved(end).wait(slice, &ready));
        // A chore may queue GPU work, which would make the GPU switch to this process just as the other needs it.
        if !ready() {
            self.group().do_chores(wait);
        }
        Ok(())
    }

    /// Holds back a producer of GPU messages that has found the queue full, while consumers keep taking.
    ///
    /// A GPU runs one process at a time, and switching costs more than most messages. If the producer
    /// refilled each slot at once, there would be two switches for every message rather than every turn.
    fn let_consumers_run(&self) {
        let header = self.0.header();
        let (mut len, low) = (header.len(), header.capacity().saturating_sub(TURN));
        while len > low && wait::spin(TURN_PAUSE, || header.len() != len) && header.len() < len {
            len = header.len();
        }
    }

    fn await_fence(&self, fence: &Fence, head: Position, since: Instant, wait: &Wait<'_>) -> Result<()> {
        if since.elapsed() > ORPHANED_FENCE && !self.group().member.has_keeper() {
            return Err(Error::KeeperLost);
        }
        let slice = wait.slice()?;
        // The fence is not held: if another consumer takes the message, it may come to serve another.
        if !wait.detached(|| {
            wait::poll(slice, || fence.state() != FenceState::Pending || self.0.header().position(End::Head) != head)
        }) {
            self.group().do_chores(wait);
        }
        Ok(())
    }
}

/// Blames a failure of CUDA on the message that needed it.
fn undeliverable(receipt: Receipt) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::NoCuda(_) | Error::Cuda { .. } => Error::Undeliverable { cause: error.into(), receipt },
        error => error,
    }
}

impl std::fmt::Debug for Queue {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "Queue({} messages)", self.len())
    }
}
