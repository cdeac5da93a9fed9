//! Waiting for any number of pipes at once, and the overlapped calls that pipes need for it.

use std::cell::UnsafeCell;
use std::io;
use std::os::windows::io::AsRawHandle;
use std::ptr::{null, null_mut};
use std::time::Duration;

use windows_sys::Win32::Foundation::{ERROR_IO_PENDING, HANDLE, STATUS_PENDING, WAIT_TIMEOUT};
use windows_sys::Win32::Storage::FileSystem::ReadFile;
use windows_sys::Win32::System::IO::{CancelIoEx, GetOverlappedResult, OVERLAPPED};
use windows_sys::Win32::System::Threading::{CreateEventW, WaitForMultipleObjects, WaitForSingleObject};

use super::{Handle, Link, Listener, check, is, milliseconds, own};

/// Something that can become ready.
pub(crate) enum Source<'a> {
    Link(&'a Link),
    Listener(&'a Listener),
    /// A process, which is ready once it has ended.
    Process(&'a Handle),
}

pub(crate) trait Pollable {
    fn source(&self) -> Source<'_>;
}

impl Pollable for Handle {
    fn source(&self) -> Source<'_> {
        Source::Process(self)
    }
}

pub(super) fn new_event() -> io::Result<Handle> {
    // SAFETY: the handle is new.
    unsafe { own(CreateEventW(null(), 1, 0, null())) }
}

/// An overlapped call on a pipe. Dropping it cancels the call, and waits until the system has let go of it.
pub(super) struct Call {
    pipe: HANDLE,
    state: Box<UnsafeCell<OVERLAPPED>>,
    /// The outcome of a call that ended as it was made.
    at_once: Option<io::Result<()>>,
}

impl Call {
    /// Makes the call, which sets `event` when it ends.
    ///
    /// # Safety
    /// `pipe`, `event` and the call's buffer must outlive the result.
    pub unsafe fn start(pipe: &Handle, event: &Handle, call: impl FnOnce(HANDLE, *mut OVERLAPPED) -> i32) -> Self {
        let state = Box::new(UnsafeCell::new(OVERLAPPED { hEvent: event.as_raw_handle(), ..Default::default() }));
        let outcome = check(call(pipe.as_raw_handle(), state.get()));
        let at_once = Some(outcome).filter(|outcome| !outcome.as_ref().is_err_and(|error| is(error, ERROR_IO_PENDING)));
        Self { pipe: pipe.as_raw_handle(), state, at_once }
    }

    pub fn has_ended(&self) -> bool {
        // SAFETY: the state is alive, and the system writes its status last.
        self.at_once.is_some()
            || unsafe { (&raw const (*self.state.get()).Internal).read_volatile() } != STATUS_PENDING as usize
    }

    /// Cancels the call unless it has ended, and returns the bytes that it moved.
    pub fn finish(mut self) -> io::Result<usize> {
        self.stop();
        let mut len = 0;
        self.at_once.replace(Ok(())).transpose()?;
        // SAFETY: the call has ended.
        check(unsafe { GetOverlappedResult(self.pipe, self.state.get(), &mut len, 0) }).map(|()| len as usize)
    }

    fn stop(&self) {
        if !self.has_ended() {
            // SAFETY: the pipe is open, and the state is that of a call on it.
            unsafe { CancelIoEx(self.pipe, self.state.get()) };
            // Calls may share an event, so it cannot tell when this one has ended.
            while !self.has_ended() {
                std::thread::yield_now();
            }
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Waits up to `limit` until any of `sources` can be read or is closed, and says which.
/// There may be any number of links, and a few of the others.
pub(crate) fn wait_for_any(sources: &[Source<'_>], limit: Duration) -> Vec<bool> {
    let look = || sources.iter().map(Source::is_ready).collect::<Vec<_>>();
    let ready = look();
    if limit.is_zero() || ready.contains(&true) {
        return ready;
    }
    let Ok(readable) = new_event() else {
        std::thread::sleep(limit.min(Duration::from_millis(10)));
        return look();
    };
    let (mut objects, mut reads) = (vec![readable.as_raw_handle()], Vec::new());
    for source in sources {
        match source {
            // A read of no bytes ends when there is a packet, and leaves it in the pipe.
            // SAFETY: the reads are dropped before the event, and have no buffer.
            Source::Link(link) => reads.push(unsafe {
                Call::start(link.pipe(), &readable, |pipe, state| ReadFile(pipe, [].as_mut_ptr(), 0, null_mut(), state))
            }),
            Source::Listener(listener) => objects.extend(listener.events()),
            Source::Process(process) => objects.push(process.as_raw_handle()),
        }
    }
    // Each read reset the event as it started, so those that have ended by now may have left no trace in it.
    if !reads.iter().any(Call::has_ended) {
        // SAFETY: the objects are open.
        unsafe { WaitForMultipleObjects(objects.len() as u32, objects.as_ptr(), 0, milliseconds(limit)) };
    }
    drop(reads);
    look()
}

impl Source<'_> {
    fn is_ready(&self) -> bool {
        match self {
            Self::Link(link) => link.waiting_bytes() != Some(0),
            Self::Listener(listener) => listener.has_caller(),
            // SAFETY: the handle is open.
            Self::Process(process) => (unsafe { WaitForSingleObject(process.as_raw_handle(), 0) }) != WAIT_TIMEOUT,
        }
    }
}
