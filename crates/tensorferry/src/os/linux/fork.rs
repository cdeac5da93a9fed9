//! Makes `fork` safe while other threads are inside the library.
//!
//! All process-local state sits behind [`Guarded`] mutexes, and whoever holds one also holds a
//! shared gate. A fork takes the gate exclusively, so the child finds every mutex free and every
//! table whole.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock, RwLockWriteGuard};

use crate::os::{AfterFork, BeforeFork, Guarded, Side};

static GATE: RwLock<()> = RwLock::new(());
static DEPTH: AtomicU32 = AtomicU32::new(0);
static BEFORE_FORK: Guarded<Option<BeforeFork>> = Guarded::new(None);

thread_local! {
    static INSIDE_GATE: Cell<bool> = const { Cell::new(false) };
    static FORKING: Cell<Option<(RwLockWriteGuard<'static, ()>, Option<AfterFork>)>> = const { Cell::new(None) };
}

/// Runs `work` while no other thread forks.
pub(crate) fn without_fork<R>(work: impl FnOnce() -> R) -> R {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            INSIDE_GATE.set(false);
        }
    }

    static REGISTERED: AtomicBool = AtomicBool::new(false);
    if INSIDE_GATE.replace(true) {
        return work();
    }
    let _leave = Leave;
    if !REGISTERED.load(Relaxed) && !REGISTERED.swap(true, Relaxed) {
        // SAFETY: the handlers live as long as the process.
        unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
    }
    let _gate = GATE.read().unwrap_or_else(PoisonError::into_inner);
    work()
}

/// Has `before` run ahead of every fork, and what it returns on both sides after it.
/// If it returns nothing, it is tried again after other threads have had a turn.
pub(crate) fn on_fork(before: BeforeFork) {
    BEFORE_FORK.with(|hook| *hook = Some(before));
}

/// How many forks lie between the program's start and this process.
pub(crate) fn fork_depth() -> u32 {
    DEPTH.load(Relaxed)
}

extern "C" fn prepare() {
    // A fork from inside the gate is the CUDA driver starting a helper program.
    if INSIDE_GATE.replace(true) {
        return;
    }
    loop {
        let gate = GATE.write().unwrap_or_else(PoisonError::into_inner);
        match BEFORE_FORK.with(|hook| *hook).map(|before| before()) {
            Some(None) => drop(gate),
            after => return FORKING.set(Some((gate, after.flatten()))),
        }
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}

extern "C" fn in_parent() {
    finish(Side::Parent);
}

extern "C" fn in_child() {
    DEPTH.fetch_add(1, Relaxed);
    finish(Side::Child);
}

fn finish(side: Side) {
    let Some((_gate, after)) = FORKING.take() else { return };
    if let Some(after) = after {
        after(side);
    }
    if side == Side::Child {
        super::link::close_inherited();
    }
    INSIDE_GATE.set(false);
}
