//! A keeper's or a publisher's door: a named pipe that only this user can open, and only from this machine.

use std::cell::RefCell;
use std::io;
use std::os::windows::io::AsRawHandle;

use windows_sys::Win32::Foundation::{ERROR_ACCESS_DENIED, ERROR_ALREADY_EXISTS, HANDLE};
use windows_sys::Win32::Storage::FileSystem::{
    FILE_FLAG_FIRST_PIPE_INSTANCE, FILE_FLAG_OVERLAPPED, PIPE_ACCESS_DUPLEX,
};
use windows_sys::Win32::System::Pipes::{
    ConnectNamedPipe, CreateNamedPipeW, PIPE_READMODE_MESSAGE, PIPE_REJECT_REMOTE_CLIENTS, PIPE_TYPE_MESSAGE,
    PIPE_UNLIMITED_INSTANCES,
};
use windows_sys::Win32::System::Threading::CreateEventW;

use super::poll::{Call, Source, new_event};
use super::{Handle, Link, Pollable, is, own, security, wide};

/// A pipe has no backlog: each caller takes an instance, and is turned away if none is free.
const INSTANCES: usize = 8;
const BUFFER: u32 = 4096;

pub(super) fn path(name: &str) -> Vec<u16> {
    wide(&format!(r"\\.\pipe\{name}"))
}

/// One instance of the pipe, waiting for a caller.
struct Instance {
    /// First, so that it has ended by the time that the handles close.
    call: Call,
    pipe: Handle,
    event: Handle,
}

impl Instance {
    fn new(path: &[u16], flags: u32) -> io::Result<Self> {
        let (access, attributes) = (PIPE_ACCESS_DUPLEX | FILE_FLAG_OVERLAPPED | flags, security::this_user_only()?);
        let (mode, event) = (PIPE_TYPE_MESSAGE | PIPE_READMODE_MESSAGE | PIPE_REJECT_REMOTE_CLIENTS, new_event()?);
        // SAFETY: the pointers are valid, the handle is new, and the call is kept beside what it uses.
        unsafe {
            let most = PIPE_UNLIMITED_INSTANCES;
            let pipe = own(CreateNamedPipeW(path.as_ptr(), access, mode, most, BUFFER, BUFFER, 0, &attributes))?;
            Ok(Self { call: Call::start(&pipe, &event, |pipe, state| ConnectNamedPipe(pipe, state)), pipe, event })
        }
    }
}

pub(crate) struct Listener {
    path: Vec<u16>,
    instances: RefCell<Vec<Instance>>,
    /// An event that has the name for exactly as long as the listener. The pipe has it for as long as any link.
    _claim: Handle,
}

impl Listener {
    /// Fails with `AddrInUse` if the name is taken.
    pub fn bind(name: &str) -> io::Result<Self> {
        let (path, claim, attributes) = (path(name), wide(&format!(r"Global\{name}")), security::this_user_only()?);
        // SAFETY: both pointers are valid, and the handle is new.
        let _claim = unsafe { own(CreateEventW(&attributes, 1, 0, claim.as_ptr())) }?;
        if is(&io::Error::last_os_error(), ERROR_ALREADY_EXISTS) {
            return Err(io::ErrorKind::AddrInUse.into());
        }
        let first = Instance::new(&path, FILE_FLAG_FIRST_PIPE_INSTANCE)
            .map_err(|error| if is(&error, ERROR_ACCESS_DENIED) { io::ErrorKind::AddrInUse.into() } else { error })?;
        let instances = std::iter::once(Ok(first)).chain((1..INSTANCES).map(|_| Instance::new(&path, 0)));
        Ok(Self { instances: RefCell::new(instances.collect::<io::Result<_>>()?), path, _claim })
    }

    /// Fails with `WouldBlock` when nobody waits. A caller that has left already may still have sent packets.
    pub fn accept(&self) -> io::Result<Link> {
        let mut instances = self.instances.borrow_mut();
        let taken = instances.iter_mut().find(|instance| instance.call.has_ended()).ok_or(io::ErrorKind::WouldBlock)?;
        Ok(Link::over(std::mem::replace(taken, Instance::new(&self.path, 0)?).pipe))
    }

    pub(super) fn has_caller(&self) -> bool {
        self.instances.borrow().iter().any(|instance| instance.call.has_ended())
    }

    pub(super) fn events(&self) -> Vec<HANDLE> {
        self.instances.borrow().iter().map(|instance| instance.event.as_raw_handle()).collect()
    }
}

impl Pollable for Listener {
    fn source(&self) -> Source<'_> {
        Source::Listener(self)
    }
}
