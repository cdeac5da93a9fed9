//! Faults on demand. Without the `testing` feature, everything here compiles to nothing.

/// A safety mechanism that `TENSORFERRY_TEST_WITHOUT` removes, to show that a test depends on it.
#[derive(Clone, Copy)]
pub(crate) enum Mechanism {
    SendFence,
    ReleaseFence,
}

#[inline(always)]
pub(crate) fn without(mechanism: Mechanism) -> bool {
    let name = match mechanism {
        Mechanism::SendFence => "send-fence",
        Mechanism::ReleaseFence => "release-fence",
    };
    cfg!(feature = "testing") && std::env::var_os("TENSORFERRY_TEST_WITHOUT").is_some_and(|value| value == name)
}

/// A step after which a test may kill or stop this process.
#[inline(always)]
pub(crate) fn kill_point(_step: &'static str) {
    #[cfg(feature = "testing")]
    armed::pass(_step);
}

#[cfg(feature = "testing")]
pub use armed::halt_at;

#[cfg(feature = "testing")]
mod armed {
    use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

    static STEPS_LEFT: AtomicU64 = AtomicU64::new(0);
    static STOP: AtomicBool = AtomicBool::new(false);

    /// Kills this process, or only stops it, at the `nth` kill point from now. Zero disarms.
    /// The step's name goes to standard error first.
    pub fn halt_at(nth: u64, stop: bool) {
        STOP.store(stop, Relaxed);
        STEPS_LEFT.store(nth, Relaxed);
    }

    pub(super) fn pass(step: &str) {
        if STEPS_LEFT.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) == Ok(1) {
            eprintln!("halted at: {step}");
            crate::os::halt(STOP.load(Relaxed));
        }
    }
}
