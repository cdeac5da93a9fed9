//! Connections to a keeper or a publisher: packets, each with at most one handle, between processes of one user.
//!
//! A closed connection is how a death is noticed, so no other process may keep one open by
//! accident. Sockets close on exec, and a forked child closes those that it does not adopt.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};

use super::{Handle, fork_depth};
use crate::os::{Guarded, Received};

/// Why a packet can arrive without its handle.
pub(crate) const NO_HANDLE_CAUSE: &str = "too many open files; raise `ulimit -n`";

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The open sockets, each with the fork depth of the process that it belongs to.
static OPEN: Guarded<Vec<(OwnedFd, u32)>> = Guarded::new(Vec::new());

pub(super) fn close_inherited() {
    OPEN.with(|open| open.retain(|(_, depth)| *depth == fork_depth()));
}

/// An entry of [`OPEN`]. In a child that did not adopt it, it is closed and can only be dropped.
struct Socket {
    raw: RawFd,
    depth: AtomicU32,
}

impl Socket {
    fn open(create: impl FnOnce() -> io::Result<OwnedFd>) -> io::Result<Self> {
        OPEN.with(|open| {
            let fd = create()?;
            let socket = Self { raw: fd.as_raw_fd(), depth: fork_depth().into() };
            open.push((fd, fork_depth()));
            Ok(socket)
        })
    }

    fn unconnected() -> io::Result<Self> {
        Self::open(|| Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?))
    }

    fn take(&self) -> Option<OwnedFd> {
        let depth = self.depth.swap(u32::MAX, Relaxed);
        OPEN.with(|open| {
            let index = open.iter().rposition(|entry| (entry.0.as_raw_fd(), entry.1) == (self.raw, depth))?;
            Some(open.swap_remove(index).0)
        })
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        assert_eq!(self.depth.load(Relaxed), fork_depth(), "a socket was used after a fork closed it");
        // SAFETY: `OPEN` keeps the descriptor until this object is dropped, or a fork changes the depth.
        unsafe { BorrowedFd::borrow_raw(self.raw) }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // Closed inside the gate, so that no fork sees it open but unlisted.
        super::without_fork(|| drop(self.take()));
    }
}

fn address(name: &str) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

/// What tells this user from the others.
pub(crate) fn user() -> io::Result<String> {
    Ok(rustix::process::geteuid().as_raw().to_string())
}

/// The names of every user's listeners, among others.
pub(crate) fn doors() -> io::Result<Vec<String>> {
    let sockets = std::fs::read("/proc/net/unix")?;
    Ok(String::from_utf8_lossy(&sockets).lines().filter_map(|line| Some(line.split_once(" @")?.1.into())).collect())
}

/// A keeper's or a publisher's door. Its name is abstract, so it leaves no file behind.
pub(crate) struct Listener(Socket);

impl Listener {
    /// Fails with `AddrInUse` if the name is taken.
    pub fn bind(name: &str) -> io::Result<Self> {
        let socket = Socket::unconnected()?;
        net::bind(&socket, &address(name)?)?;
        net::listen(&socket, i32::MAX)?;
        Ok(Self(socket))
    }

    /// Fails with `WouldBlock` when nobody waits, and with `PermissionDenied` for another user.
    pub fn accept(&self) -> io::Result<Link> {
        Link(Socket::open(|| Ok(net::accept_with(&self.0, FLAGS)?))?).of_this_user()
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// One end of a connection. No call on it blocks.
pub(crate) struct Link(Socket);

impl Link {
    /// Fails with `ConnectionRefused` when nobody listens, with `WouldBlock` when too many others
    /// wait to be accepted, and with `PermissionDenied` for another user.
    pub fn connect(name: &str) -> io::Result<Self> {
        let socket = Socket::unconnected()?;
        net::connect(&socket, &address(name)?)?;
        Self(socket).of_this_user()
    }

    pub fn pair() -> io::Result<(Self, Self)> {
        super::without_fork(|| {
            let (near, far) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
            Ok((Self::from_handle(near)?, Self::from_handle(far)?))
        })
    }

    pub(super) fn from_handle(handle: Handle) -> io::Result<Self> {
        Socket::open(|| Ok(handle)).map(Self)
    }

    /// Turns the link into a plain handle, which forked children inherit.
    pub fn into_handle(self) -> Handle {
        self.0.take().expect("the link belongs to this process")
    }

    /// Keeps the link open in this newly forked child. Only a fork handler may call it.
    pub fn adopt(&self) {
        self.0.depth.store(fork_depth(), Relaxed);
        OPEN.with(|open| {
            open.iter_mut().filter(|entry| entry.0.as_raw_fd() == self.0.raw).for_each(|entry| entry.1 = fork_depth())
        });
    }

    fn of_this_user(self) -> io::Result<Self> {
        // rustix insists on a pid, which a peer in another pid namespace does not have.
        let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: 0 };
        let mut len = size_of::<libc::ucred>() as libc::socklen_t;
        // SAFETY: `peer` has the layout and the length that this option writes.
        if unsafe {
            libc::getsockopt(self.0.raw, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
        } != 0
        {
            return Err(io::Error::last_os_error());
        }
        let me = rustix::process::geteuid().as_raw();
        if peer.uid == me { Ok(self) } else { Err(crate::os::stranger(peer.uid, me)) }
    }

    pub fn send(&self, packet: &[u8], handle: Option<&Handle>) -> io::Result<()> {
        let handles = handle.map(AsFd::as_fd);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if handles.is_some() {
            control.push(SendAncillaryMessage::ScmRights(handles.as_slice()));
        }
        net::sendmsg(self, &[IoSlice::new(packet)], &mut control, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)?;
        Ok(())
    }

    /// A packet arrives without its handle if this process has no descriptor to spare.
    pub fn receive(&self, packet: &mut [u8]) -> Received {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
        match net::recvmsg(self, &mut [IoSliceMut::new(packet)], &mut control, flags) {
            Ok(message) if message.bytes == 0 => Received::Closed,
            Ok(message) => {
                let handle = control.drain().find_map(|message| match message {
                    RecvAncillaryMessage::ScmRights(mut handles) => handles.next(),
                    _ => None,
                });
                Received::Packet { len: message.bytes, handle }
            }
            // A reset is reported once, ahead of the packets that the other end sent before it closed.
            Err(Errno::AGAIN | Errno::INTR | Errno::NOMEM | Errno::CONNRESET) => Received::Nothing,
            Err(_) => Received::Closed,
        }
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Something that can become ready.
pub(crate) trait Pollable: AsFd {
    fn source(&self) -> BorrowedFd<'_> {
        self.as_fd()
    }
}

impl<T: AsFd> Pollable for T {}

/// Waits up to `limit` until any of `sources` can be read or is closed, and says which.
pub(crate) fn wait_for_any(sources: &[BorrowedFd<'_>], limit: Duration) -> Vec<bool> {
    let mut polled: Vec<_> = sources.iter().map(|source| PollFd::new(source, PollFlags::IN)).collect();
    let limit = Timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos().into() };
    // An interrupted poll reports nothing ready, and the caller comes back.
    let _ = rustix::event::poll(&mut polled, Some(&limit));
    polled.iter().map(|source| !source.revents().is_empty()).collect()
}
