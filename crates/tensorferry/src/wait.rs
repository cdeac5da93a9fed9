//! How long a call may block, and what its caller does meanwhile.
//!
//! No code in this crate sleeps while it holds a lock. An operation is an attempt that either
//! finishes or says what stood in its way; the caller then sleeps for one slice and tries again.

use std::cell::OnceCell;
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// The longest sleep. Between two, a call checks for interrupts and does its chores.
const SLICE: Duration = Duration::from_millis(50);

/// A busy lock or keeper is given this long even by a call that must not block, so that a
/// preempted peer does not make a queue look full or empty. A stopped peer still ends in a timeout.
const GRACE: Duration = Duration::from_millis(500);

/// Covers a switch between two GPU contexts, which a sleep would overshoot.
pub(crate) const GPU_SWITCH: Duration = Duration::from_micros(400);

/// Lets an interpreter run other threads during long work, and cancel a wait.
pub trait Runtime {
    /// Runs `work`, which blocks or copies, exactly once.
    fn detach(&self, work: &mut (dyn FnMut() + Send));
    /// Called between sleeps; an error ends the call.
    fn check_interrupt(&self) -> Result<()>;
}

struct Plain;

impl Runtime for Plain {
    fn detach(&self, work: &mut (dyn FnMut() + Send)) {
        work();
    }

    fn check_interrupt(&self) -> Result<()> {
        Ok(())
    }
}

/// The time limit of one call. Its clock starts when the call first blocks.
pub struct Wait<'a> {
    timeout: Option<Duration>,
    started: OnceCell<Instant>,
    runtime: &'a dyn Runtime,
    interruptible: bool,
}

impl Wait<'static> {
    /// Blocks for as long as it takes.
    pub fn forever() -> Self {
        Self::new(None, &Plain)
    }

    /// Gives up with [`Error::Timeout`] after `timeout`.
    pub fn timeout(timeout: Duration) -> Self {
        Self::new(Some(timeout), &Plain)
    }
}

impl<'a> Wait<'a> {
    /// A wait that cooperates with `runtime`.
    pub fn new(timeout: Option<Duration>, runtime: &'a dyn Runtime) -> Self {
        Self { timeout, started: OnceCell::new(), runtime, interruptible: true }
    }

    /// Runs long work. The caller must hold no lock.
    pub(crate) fn detached<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let (mut work, mut result) = (Some(work), None);
        self.runtime.detach(&mut || result = work.take().map(|work| work()));
        result.expect("the runtime runs the work it is given")
    }

    /// The wait for work on a message that has been taken, which a timeout or an interrupt would lose.
    pub fn unlimited(&self) -> Self {
        Self { interruptible: false, ..Self::new(None, self.runtime) }
    }

    pub(crate) fn is_immediate(&self) -> bool {
        self.timeout == Some(Duration::ZERO)
    }

    /// How long the next sleep for a message, or for room, may last.
    pub(crate) fn slice(&self) -> Result<Duration> {
        self.slice_at_least(Duration::ZERO)
    }

    /// How long the next sleep may last for a lock or the keeper, awaited `since` then.
    pub(crate) fn slice_with_grace(&self, since: Instant) -> Result<Duration> {
        self.slice_at_least(GRACE.saturating_sub(since.elapsed()))
    }

    fn slice_at_least(&self, floor: Duration) -> Result<Duration> {
        if self.interruptible {
            self.runtime.check_interrupt()?;
        }
        let Some(timeout) = self.timeout else { return Ok(SLICE) };
        let left = timeout.saturating_sub(self.started.get_or_init(Instant::now).elapsed()).max(floor);
        if left.is_zero() { Err(Error::Timeout) } else { Ok(left.min(SLICE)) }
    }
}

/// Polls `ready` for up to `limit`, and says whether it came true.
///
/// The core is offered to others every microsecond or so: on a crowded machine the process that
/// would make `ready` true may be waiting for it.
pub(crate) fn spin(limit: Duration, ready: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    loop {
        for _ in 0..64 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        if start.elapsed() >= limit {
            return false;
        }
        std::thread::yield_now();
    }
}

/// Polls `ready` for up to `limit`, for events that wake nobody, such as a write by a GPU.
/// It oversleeps by an eighth of the time waited, at most.
pub(crate) fn poll(limit: Duration, ready: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    if spin(limit.min(GPU_SWITCH), &ready) {
        return true;
    }
    while let Some(left) = limit.checked_sub(start.elapsed()) {
        std::thread::sleep(left.min(start.elapsed() / 8));
        if ready() {
            return true;
        }
    }
    false
}
