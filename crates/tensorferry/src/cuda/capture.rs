//! Keeps context-wide calls away from CUDA graph captures, which they would break.
//!
//! The driver cannot say whether any stream of a context is capturing, so whoever captures says so.

use crate::os::Guarded;

static CAPTURES: Guarded<usize> = Guarded::new(0);

/// Announces a graph capture that is about to begin. Until the matching [`capture_ended`], dropped
/// GPU tensors stay parked and are not reused.
pub fn capture_started() {
    CAPTURES.with(|count| *count += 1);
}

/// Announces that a graph capture has ended, or failed to begin.
pub fn capture_ended() {
    CAPTURES.with(|count| *count = count.saturating_sub(1));
}

/// Runs `work` if no capture is in progress, and lets none start meanwhile.
pub(crate) fn unless_capturing<T>(work: impl FnOnce() -> T) -> Option<T> {
    CAPTURES.with(|count| (*count == 0).then(work))
}
