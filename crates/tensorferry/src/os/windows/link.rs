//! Connections to a keeper or a publisher: packets, each with at most one handle, between processes of one user.
//!
//! A packet ends with the sender's process id and the handle's value there, and the receiver
//! duplicates it from that process. The sender keeps it open for as long as the link, so a packet
//! that is never read leaks nothing.

use std::io;
use std::os::windows::io::AsRawHandle;
use std::ptr::{null, null_mut};

use windows_sys::Win32::Foundation::{
    DUPLICATE_SAME_ACCESS, DuplicateHandle, ERROR_FILE_NOT_FOUND, ERROR_MORE_DATA, ERROR_OPERATION_ABORTED,
    ERROR_PIPE_BUSY, GENERIC_READ, GENERIC_WRITE, HANDLE,
};
use windows_sys::Win32::Storage::FileSystem::{
    CreateFileW, FILE_FLAG_OVERLAPPED, OPEN_EXISTING, ReadFile, SECURITY_IDENTIFICATION, SECURITY_SQOS_PRESENT,
    WriteFile,
};
use windows_sys::Win32::System::Pipes::{PIPE_READMODE_MESSAGE, PeekNamedPipe, SetNamedPipeHandleState};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, GetProcessId, PROCESS_DUP_HANDLE, PROCESS_SYNCHRONIZE};

use super::poll::{Call, Source, new_event};
use super::{Handle, Listener, Pollable, check, is, listener, own, process, security};
use crate::os::{Guarded, Received};

/// Why a packet can arrive without its handle.
pub(crate) const NO_HANDLE_CAUSE: &str =
    "Windows refused to duplicate a handle; run all of the processes as administrator, or none";

const TRAILER: usize = 8;
/// In place of a handle's value: the sending process itself, which can be opened even while it is dying.
const SENDER: u32 = u32::MAX;

/// One end of a connection. No call on it blocks.
pub(crate) struct Link {
    /// First, so that the receiver can tell by the pipe whether the handles are still the ones that were sent.
    pipe: Handle,
    sent: Guarded<Vec<Handle>>,
}

impl Link {
    /// Fails with `ConnectionRefused` when nobody listens, with `WouldBlock` when too many others
    /// wait to be accepted, and with `PermissionDenied` for another user.
    pub fn connect(name: &str) -> io::Result<Self> {
        // Whoever listens may learn who we are, but not act as us.
        let flags = FILE_FLAG_OVERLAPPED | SECURITY_SQOS_PRESENT | SECURITY_IDENTIFICATION;
        let (path, access) = (listener::path(name), GENERIC_READ | GENERIC_WRITE);
        // SAFETY: the path ends in a NUL, and the handle is new.
        let pipe = match unsafe { own(CreateFileW(path.as_ptr(), access, 0, null(), OPEN_EXISTING, flags, null_mut())) }
        {
            Err(error) if is(&error, ERROR_FILE_NOT_FOUND) => Err(io::ErrorKind::ConnectionRefused.into()),
            Err(error) if is(&error, ERROR_PIPE_BUSY) => Err(io::ErrorKind::WouldBlock.into()),
            opened => opened,
        }?;
        let link = Self::over(pipe);
        // SAFETY: the pipe is open.
        let readied = check(unsafe {
            SetNamedPipeHandleState(link.pipe.as_raw_handle(), &PIPE_READMODE_MESSAGE, null(), null())
        });
        match security::check_owner(&link.pipe).and(readied) {
            Err(_) if link.waiting_bytes().is_none() => Err(io::ErrorKind::ConnectionRefused.into()),
            checked => checked.map(|()| link),
        }
    }

    pub fn pair() -> io::Result<(Self, Self)> {
        let name = format!("tensorferry.{:032x}", crate::os::random()?);
        let listener = Listener::bind(&name)?;
        let near = Self::connect(&name)?;
        while super::wait_for_any(&[listener.source()], std::time::Duration::from_secs(1)) == [false] {}
        Ok((near, listener.accept()?))
    }

    pub(super) fn over(pipe: Handle) -> Self {
        Self { pipe, sent: Guarded::new(Vec::new()) }
    }

    pub(super) fn pipe(&self) -> &Handle {
        &self.pipe
    }

    /// Turns the link into a plain handle, which can be duplicated into a child.
    pub fn into_handle(self) -> Handle {
        self.pipe
    }

    pub fn adopt(&self) {}

    /// How much there is to read; nothing if the other end has closed and all has been read.
    pub(super) fn waiting_bytes(&self) -> Option<u32> {
        let mut len = 0;
        // SAFETY: the pipe is open, and the one output is valid for a write.
        let peeked =
            unsafe { PeekNamedPipe(self.pipe.as_raw_handle(), null_mut(), 0, null_mut(), &mut len, null_mut()) };
        (peeked != 0).then_some(len)
    }

    pub fn send(&self, packet: &[u8], handle: Option<&Handle>) -> io::Result<()> {
        let value = match handle {
            None => 0,
            // SAFETY: the handle is open. If it is not a process's, the answer is zero.
            Some(handle) if unsafe { GetProcessId(handle.as_raw_handle()) } == std::process::id() => SENDER,
            Some(handle) => {
                let kept = handle.try_clone()?;
                (kept.as_raw_handle() as u32, self.sent.with(|sent| sent.push(kept))).0
            }
        };
        let bytes = [packet, bytemuck::bytes_of(&[std::process::id(), value])].concat();
        let (event, len) = (new_event()?, bytes.len() as u32);
        // SAFETY: the call is finished before the event and the bytes are dropped.
        let write = unsafe {
            Call::start(&self.pipe, &event, |pipe, state| WriteFile(pipe, bytes.as_ptr(), len, null_mut(), state))
        };
        match write.finish() {
            Ok(_) => Ok(()),
            Err(error) if is(&error, ERROR_OPERATION_ABORTED) => Err(io::ErrorKind::WouldBlock.into()),
            Err(_) => Err(io::ErrorKind::BrokenPipe.into()),
        }
    }

    /// A packet that is too long for `packet` is cut short. It arrives without its handle if the system refuses that.
    pub fn receive(&self, packet: &mut [u8]) -> Received {
        let (event, mut bytes) = match (self.waiting_bytes(), new_event()) {
            (None, _) => return Received::Closed,
            (Some(len @ 1..), Ok(event)) => (event, vec![0; len.min(1 << 16) as usize]),
            _ => return Received::Nothing,
        };
        let (buffer, room) = (bytes.as_mut_ptr(), bytes.len() as u32);
        // SAFETY: the call is finished before the event and the bytes are used again.
        let read =
            unsafe { Call::start(&self.pipe, &event, |pipe, state| ReadFile(pipe, buffer, room, null_mut(), state)) };
        match read.finish() {
            Ok(len) => bytes.truncate(len),
            Err(error) if is(&error, ERROR_OPERATION_ABORTED) => return Received::Nothing,
            Err(error) if is(&error, ERROR_MORE_DATA) => bytes.clear(),
            Err(_) => return Received::Closed,
        }
        let (body, trailer) = bytes.split_last_chunk().unwrap_or((&[], &[0; TRAILER]));
        let handle = match bytemuck::cast::<_, [u32; 2]>(*trailer) {
            [_, 0] => None,
            [pid, SENDER] => process::open(pid, PROCESS_SYNCHRONIZE).ok(),
            [pid, value] => match (pull(pid, value), self.waiting_bytes()) {
                (handle, Some(_)) => handle.ok(),
                // The value may have come to mean something else.
                (_, None) => return Received::Closed,
            },
        };
        let len = body.len().min(packet.len());
        packet[..len].copy_from_slice(&body[..len]);
        Received::Packet { len, handle }
    }
}

/// Duplicates the handle `value` of the process `pid` into this one.
fn pull(pid: u32, value: u32) -> io::Result<Handle> {
    let (sender, mut ours) = (process::open(pid, PROCESS_DUP_HANDLE)?, null_mut());
    // SAFETY: the output is valid for a write, and the handle is new.
    unsafe {
        let (from, to) = (sender.as_raw_handle(), GetCurrentProcess());
        check(DuplicateHandle(from, value as usize as HANDLE, to, &mut ours, 0, 0, DUPLICATE_SAME_ACCESS))?;
        own(ours)
    }
}

impl Pollable for Link {
    fn source(&self) -> Source<'_> {
        Source::Link(self)
    }
}
