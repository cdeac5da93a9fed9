//! Sleeping on a word of shared memory, which `WaitOnAddress` cannot do across processes.
//!
//! Each word has a manual-reset event, named after its section and its offset, that exists while
//! anyone sleeps on it. A sleeper keeps no state there, so its death needs no repair.
//!
//! The event may still be set from an earlier wake-up, so a sleeper resets it. That can undo a
//! wake-up that another sleeper has yet to see. If the word has changed since the first read it, the
//! first sets the event again. If not, it has asked for a later wake-up, which serves them both.
//! A sleeper that waits for something else, or whose peer dies between the two calls, wakes at its limit.

use std::os::windows::io::AsRawHandle;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use windows_sys::Win32::System::Threading::{
    CreateEventW, EVENT_MODIFY_STATE, OpenEventW, ResetEvent, SetEvent, WaitForSingleObject,
};

use super::{memory, milliseconds, own, security, wide};

/// Global, because a service or a remote shell is in another session than the user's desktop.
fn name_of(word: &AtomicU32) -> Option<Vec<u16>> {
    let (section, offset) = memory::locate(word.as_ptr() as usize)?;
    Some(wide(&format!(r"Global\tensorferry-{section:032x}-{offset:x}")))
}

/// Sleeps while `word` is `expected`, for at most `limit`. It may return early for no reason.
pub(crate) fn sleep_on(word: &AtomicU32, expected: u32, limit: Duration) {
    let event = name_of(word).zip(security::this_user_only().ok()).and_then(|(name, attributes)| {
        // SAFETY: both pointers are valid, and the handle is new.
        unsafe { own(CreateEventW(&attributes, 1, 0, name.as_ptr())) }.ok()
    });
    let Some(event) = event else { return std::thread::sleep(limit.min(Duration::from_millis(1))) };
    if word.load(SeqCst) == expected {
        // SAFETY: the event is open.
        unsafe {
            ResetEvent(event.as_raw_handle());
            if word.load(SeqCst) == expected {
                WaitForSingleObject(event.as_raw_handle(), milliseconds(limit));
            } else {
                SetEvent(event.as_raw_handle());
            }
        }
    }
}

/// Wakes every thread, of any process, that sleeps on `word`.
pub(crate) fn wake_all(word: &AtomicU32) {
    let Some(name) = name_of(word) else { return };
    // SAFETY: the name ends in a NUL, and the handle is new. With no sleeper there is no event.
    unsafe {
        if let Ok(event) = own(OpenEventW(EVENT_MODIFY_STATE, 0, name.as_ptr())) {
            SetEvent(event.as_raw_handle());
        }
    }
}
