//! Faults on demand. Without the `testing` feature, nothing here has any effect.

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

/// Whether `bytes` of segments are more than `TENSORFERRY_TEST_COMMIT_LIMIT`. Wine has no limit of its own.
#[allow(dead_code, reason = "only Windows commits")]
pub(crate) fn exceeds_commit_limit(bytes: impl FnOnce() -> usize) -> bool {
    cfg!(feature = "testing")
        && std::env::var("TENSORFERRY_TEST_COMMIT_LIMIT").is_ok_and(|limit| bytes() > limit.parse().expect("a number"))
}

/// `TENSORFERRY_TEST_TRIAL_SECONDS`, so that a test of a hanging driver need not wait for the real limit.
pub(crate) fn trial_limit() -> Option<std::time::Duration> {
    let seconds = std::env::var("TENSORFERRY_TEST_TRIAL_SECONDS").ok().filter(|_| cfg!(feature = "testing"))?;
    Some(std::time::Duration::from_secs(seconds.parse().expect("a number")))
}

/// A step after which a test may kill or stop this process.
#[inline(always)]
pub(crate) fn kill_point(_step: &'static str) {
    #[cfg(feature = "testing")]
    armed::pass(_step);
}

#[cfg(feature = "testing")]
pub use armed::{audit, halt_at};

#[cfg(feature = "testing")]
pub use crate::{channel::fuzz::open_envelope, group::fuzz::talk_to_keeper};

/// Has `TENSORFERRY_TEST_KEEPER_HALT` name the kill point at which this keeper dies.
pub(crate) fn arm_keeper() {
    #[cfg(feature = "testing")]
    halt_at(std::env::var("TENSORFERRY_TEST_KEEPER_HALT").map_or(0, |nth| nth.parse().expect("a number")), false);
}

#[cfg(feature = "testing")]
mod armed {
    use std::io::Write;
    use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

    use crate::{Group, Result, Wait};

    static STEPS_LEFT: AtomicU64 = AtomicU64::new(0);
    static STOP: AtomicBool = AtomicBool::new(false);

    /// Kills this process, or only stops it, at the `nth` kill point from now. Zero disarms.
    /// The step's name is first added to the file that `TENSORFERRY_TEST_STEPS` names, if any.
    pub fn halt_at(nth: u64, stop: bool) {
        STOP.store(stop, Relaxed);
        STEPS_LEFT.store(nth, Relaxed);
    }

    pub(super) fn pass(step: &str) {
        if STEPS_LEFT.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) == Ok(1) {
            if let Some(path) = std::env::var_os("TENSORFERRY_TEST_STEPS") {
                let file = std::fs::File::options().append(true).create(true).open(path);
                file.and_then(|mut file| file.write_all(format!("{step}\n").as_bytes())).expect("the file is writable");
            }
            crate::os::halt(STOP.load(Relaxed));
        }
    }

    /// Panics unless every invariant of the group's shared state holds.
    pub fn audit(group: &Group, wait: &Wait<'_>) -> Result<()> {
        group.member.begin(wait).map(|tx| tx.audit())
    }
}
