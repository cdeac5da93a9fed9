//! A lock that names its owner, so that a dead owner's lock can be broken.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use super::MemberId;
use super::sync::{AtomicU32, TRIES, sleep_on, spin, wake_all};
use crate::testing::kill_point;

const SLEEPERS: u32 = 1;
const SPIN: Duration = Duration::from_micros(20);

/// Zero when free; else the owner plus one, shifted left, and the [`SLEEPERS`] bit.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Lock(AtomicU32);

pub(crate) struct Guard<'a>(&'a Lock);

fn stamp(owner: MemberId) -> u32 {
    (owner + 1) << 1
}

impl Lock {
    /// Takes the lock unless it stays busy for a moment.
    pub fn try_lock(&self, owner: MemberId) -> Option<Guard<'_>> {
        let mut seen = 0;
        for _ in 0..TRIES {
            // Acquire: pairs with the swap in `unlock`.
            if seen == 0 && self.0.compare_exchange(0, stamp(owner), Acquire, Relaxed).is_ok() {
                kill_point("locked");
                return Some(Guard(self));
            }
            std::hint::spin_loop();
            seen = self.0.load(Relaxed);
        }
        None
    }

    /// Waits up to `limit` for the lock to be released, without taking it.
    pub fn wait(&self, limit: Duration) {
        if spin(SPIN.min(limit), || self.0.load(Relaxed) == 0) {
            return;
        }
        if let Ok(held) = self.0.fetch_update(Relaxed, Relaxed, |word| (word != 0).then_some(word | SLEEPERS)) {
            sleep_on(&self.0, held | SLEEPERS, limit);
        }
    }

    pub fn is_held_by(&self, owner: MemberId) -> bool {
        self.0.load(Acquire) & !SLEEPERS == stamp(owner)
    }

    /// Frees the lock if `dead` holds it. Sleepers are woken either way, as `dead` may have been
    /// killed between releasing the lock and waking them.
    pub fn repair(&self, dead: MemberId) {
        if self.is_held_by(dead) {
            self.0.swap(0, Release);
        }
        kill_point("broke a lock");
        wake_all(&self.0);
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        let word = self.0.0.swap(0, Release);
        kill_point("unlocked");
        if word & SLEEPERS != 0 {
            wake_all(&self.0.0);
        }
    }
}
