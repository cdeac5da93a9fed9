//! Every interleaving of the lock and of the wake-up protocol, from their real source.
//!
//! The model's sleeps never time out, so a lost wake-up shows as a deadlock.

// The model is the same on every system, and Wine cannot unwind the stacks of loom's threads.
#![cfg(not(windows))]
#![allow(dead_code)]

use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::AtomicBool;
use loom::thread;

#[path = "../src/shared/lock.rs"]
mod lock;
#[path = "../src/shared/signal.rs"]
mod signal;

use lock::Lock;
use signal::Signal;

type MemberId = u32;

mod testing {
    pub fn kill_point(_: &str) {}
}

mod sync {
    use std::cell::Cell;
    use std::sync::atomic::Ordering::Relaxed;
    use std::time::Duration;

    pub use loom::sync::atomic::{AtomicU32, fence};
    use loom::sync::{Condvar, Mutex};

    pub const TRIES: usize = 1;

    loom::lazy_static! {
        static ref KERNEL: (Mutex<()>, Condvar) = (Mutex::new(()), Condvar::new());
    }
    loom::thread_local! {
        /// Set in a thread that is killed just before it would wake anyone.
        pub static DOOMED: Cell<bool> = Cell::new(false);
    }

    /// Makes the kernel, which must exist before the threads that use it.
    pub fn boot() {
        drop(KERNEL.0.lock());
    }

    pub fn sleep_on(word: &AtomicU32, expected: u32, _: Duration) {
        let guard = KERNEL.0.lock().unwrap();
        if word.load(Relaxed) == expected {
            drop(KERNEL.1.wait(guard));
        }
    }

    pub fn wake_all(_: &AtomicU32) {
        if !DOOMED.with(Cell::get) {
            let _guard = KERNEL.0.lock();
            KERNEL.1.notify_all();
        }
    }

    pub fn spin(_: Duration, _: impl Fn() -> bool) -> bool {
        false
    }
}

fn model(test: impl Fn() + Sync + Send + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(move || {
        sync::boot();
        test();
    });
}

#[derive(Default)]
struct Counter {
    lock: Lock,
    value: UnsafeCell<u32>,
}

impl Counter {
    fn increment(&self, member: MemberId, keep_lock: bool) -> u32 {
        loop {
            if let Some(guard) = self.lock.try_lock(member) {
                // SAFETY: this is what the model checks.
                let value = self.value.with_mut(|value| unsafe {
                    *value += 1;
                    *value
                });
                if keep_lock {
                    std::mem::forget(guard);
                }
                return value;
            }
            self.lock.wait(Duration::MAX);
            thread::yield_now();
        }
    }
}

fn spawn<T: 'static, R: 'static>(shared: &Arc<T>, work: impl FnOnce(&T) -> R + 'static) -> thread::JoinHandle<R> {
    let shared = shared.clone();
    thread::spawn(move || work(&shared))
}

#[test]
fn the_lock_excludes_and_wakes_its_sleepers() {
    model(|| {
        let counter = Arc::new(Counter::default());
        let others = [1, 2].map(|member| spawn(&counter, move |counter| counter.increment(member, false)));
        let mine = counter.increment(3, false);
        assert_eq!(mine + others.map(|other| other.join().unwrap()).iter().sum::<u32>(), 1 + 2 + 3);
    });
}

#[test]
fn a_repair_frees_whoever_waits_for_a_dead_owner() {
    for dies_holding_it in [true, false] {
        model(move || {
            let counter = Arc::new(Counter::default());
            let victim = spawn(&counter, move |counter| {
                sync::DOOMED.with(|doomed| doomed.set(true));
                counter.increment(1, dies_holding_it)
            });
            let survivor = spawn(&counter, |counter| counter.increment(2, false));
            let victims = victim.join().unwrap();
            counter.lock.repair(1);
            assert_eq!(victims + survivor.join().unwrap(), 1 + 2);
        });
    }
}

#[derive(Default)]
struct Flag {
    signal: Signal,
    is_set: AtomicBool,
}

impl Flag {
    fn wait(&self) {
        while !self.is_set.load(Acquire) {
            self.signal.wait(Duration::MAX, || self.is_set.load(Acquire));
            thread::yield_now();
        }
    }
}

#[test]
fn a_notification_reaches_every_waiter() {
    model(|| {
        let flag = Arc::new(Flag::default());
        let waiters = [(); 2].map(|()| spawn(&flag, Flag::wait));
        flag.is_set.store(true, Release);
        flag.signal.notify();
        assert!(waiters.into_iter().all(|waiter| waiter.join().is_ok()));
    });
}

#[test]
fn a_repair_delivers_the_wake_up_that_a_killed_notifier_owed() {
    for begins_to_notify in [true, false] {
        model(move || {
            let flag = Arc::new(Flag::default());
            let waiter = spawn(&flag, Flag::wait);
            let victim = spawn(&flag, move |flag| {
                sync::DOOMED.with(|doomed| doomed.set(true));
                flag.is_set.store(true, Release);
                if begins_to_notify {
                    flag.signal.notify();
                }
            });
            victim.join().unwrap();
            flag.signal.repair();
            assert!(waiter.join().is_ok());
        });
    }
}
