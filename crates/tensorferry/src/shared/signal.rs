//! Sleeping until a condition on shared memory comes true.
//!
//! A waiter announces itself and then checks the condition; a notifier makes it true and then
//! checks for waiters. The two fences ensure that at least one sees the other. All sleepers are
//! woken together, so none can take a wake-up with it when it is killed.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::sync::{AtomicU32, fence, sleep_on, spin, wake_all};
use crate::testing::kill_point;

const SLEEPERS: u32 = 1;
/// About the cost of a sleep and a wake-up.
const SPIN: Duration = Duration::from_micros(50);

/// A count of wake-ups, shifted left, and the [`SLEEPERS`] bit.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Signal(AtomicU32);

impl Signal {
    /// Waits up to `limit` for `ready`. It may return early for no reason.
    pub fn wait(&self, limit: Duration, ready: impl Fn() -> bool) {
        if spin(SPIN.min(limit), &ready) {
            return;
        }
        let word = self.0.fetch_or(SLEEPERS, Relaxed) | SLEEPERS;
        fence(SeqCst);
        kill_point("about to sleep");
        if !ready() {
            sleep_on(&self.0, word, limit);
        }
    }

    /// Wakes the waiters, after their condition has changed. It makes no system call if none sleeps.
    pub fn notify(&self) {
        fence(SeqCst);
        let word = self.0.load(Relaxed);
        if word & SLEEPERS != 0 && self.0.compare_exchange(word, word.wrapping_add(1), Relaxed, Relaxed).is_ok() {
            kill_point("about to wake");
            wake_all(&self.0);
        }
    }

    /// Finishes a notification that a dead member may have left at any step.
    pub fn repair(&self) {
        self.notify();
        wake_all(&self.0);
    }
}
