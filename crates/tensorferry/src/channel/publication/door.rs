//! A publication's name. A thread of the writer listens under it, so the system frees it when the writer dies.
//!
//! Each caller is sent a ticket for the queue. The tickets' bearer is a seat that the writer keeps
//! for as long as it publishes, so readers also learn from that seat when it has gone.

use std::hash::Hasher;
use std::io::ErrorKind;
use std::thread::JoinHandle;
use std::time::Duration;

use siphasher::sip128::{Hasher128, SipHasher};

use super::super::Queue;
use super::super::wire::{Reader, Write};
use crate::arena::{Group, Stub, Uninherited};
use crate::error::During;
use crate::os::{self, Link, Listener, Pollable, Received};
use crate::shared::{MemberId, VERSION};
use crate::{Error, Result, Wait};

/// How soon a reader that waits for a name, or a thread that has run out of handles, tries again.
const RETRY: Duration = Duration::from_millis(10);

/// Any text can be a name, and each user has their own names.
fn address(name: &str) -> Result<String> {
    if name.is_empty() {
        return Err(Error::Invalid("the name of a publication must not be empty".into()));
    }
    let mut hasher = SipHasher::new();
    hasher.write(format!("{}/{name}", os::user().during("name this user")?).as_bytes());
    Ok(format!("tensorferry.{:032x}", hasher.finish128().as_u128()))
}

/// The seat that shows whether a writer is still there.
#[derive(Clone, Copy)]
pub(super) struct Writer {
    seat: MemberId,
    token: u32,
}

impl Writer {
    pub fn is_there(self, group: &Group) -> bool {
        group.control().token_of(self.seat) == self.token
    }
}

/// The name is free again once this is dropped.
pub(super) struct Door {
    /// Closing it ends the thread.
    bell: Option<Link>,
    thread: Option<JoinHandle<()>>,
    fork_depth: u32,
}

impl Door {
    /// Takes the name. Callers are kept waiting until `queue` has a message.
    pub fn open(name: &str, queue: &Queue, wait: &Wait<'_>) -> Result<Self> {
        let (address, queue, enrolment) =
            (address(name)?, Uninherited::new(queue.clone()), queue.group().member.enrol_another()?);
        let ((bell, rung), (bound, binding)) = (Link::pair().during("publish")?, std::sync::mpsc::sync_channel(1));
        // A listener belongs to the thread that made it.
        let serve = move || match Listener::bind(&address) {
            Ok(listener) => {
                let _ = bound.send(Ok(()));
                serve(&listener, &rung, &queue, enrolment.seat);
                drop(enrolment);
            }
            Err(error) => drop(bound.send(Err(error))),
        };
        let thread = std::thread::Builder::new().name("tensorferry".into()).spawn(serve).during("start a thread")?;
        let door = Self { bell: Some(bell), thread: Some(thread), fork_depth: os::fork_depth() };
        match wait.detached(move || binding.recv().expect("the thread answers")) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => Err(Error::NameInUse(name.into())),
            bound => bound.during("publish").map(|()| door),
        }
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.bell = None;
        match self.thread.take() {
            thread if self.fork_depth != os::fork_depth() => std::mem::forget(thread),
            thread => drop(thread.map(JoinHandle::join)),
        }
    }
}

fn serve(listener: &Listener, rung: &Link, queue: &Uninherited<Queue>, seat: MemberId) {
    let queue = || queue.with(|queue| queue.clone()).expect("a forked child has no such thread");
    let greet = |caller: Link| {
        let queue = queue();
        let mut packet = [VERSION, queue.group().control().token_of(seat)].map(u32::to_ne_bytes).concat();
        packet.stub(Stub::issue(queue.hold(), Some(seat), &Wait::timeout(Duration::ZERO))?);
        caller.send(&packet, None).during("answer a reader")
    };
    let is_rung = |limit| os::wait_for_any(&[rung.source()], limit) == [true];
    while os::wait_for_any(&[rung.source(), listener.source()], Duration::from_secs(3600)).first() == Some(&false) {
        // A caller that is not answered calls again.
        let is_stuck = queue().is_empty() || listener.accept().map(greet).is_err();
        if is_stuck && is_rung(RETRY / 10) {
            return;
        }
    }
}

/// Finds the queue under `name`, waiting for the name to appear if `is_patient`.
pub(super) fn enter(name: &str, is_patient: bool, wait: &Wait<'_>) -> Result<(Queue, Writer)> {
    let address = address(name)?;
    loop {
        let is_there = match Link::connect(&address) {
            Ok(link) => match listen(&link, wait) {
                Ok(Some(entered)) => return Ok(entered),
                // The writer has just gone, or is busy.
                Ok(None) | Err(Error::TicketExpired(_)) => true,
                Err(Error::KeeperLost) if Link::connect(&address).is_err() => false,
                Err(error) => return Err(error),
            },
            Err(error) => match error.kind() {
                ErrorKind::ConnectionRefused => false,
                ErrorKind::WouldBlock => true,
                ErrorKind::PermissionDenied => {
                    return Err(Error::Refused(format!("refusing the writer of {name:?}: {error}")));
                }
                _ => return Err(error).during("attach"),
            },
        };
        let pause = match wait.slice() {
            Ok(slice) if is_there || is_patient => slice.min(RETRY),
            Ok(_) | Err(Error::Timeout) if !is_there => return Err(Error::UnknownName(name.into())),
            slice => slice?,
        };
        wait.detached(|| std::thread::sleep(pause));
    }
}

fn listen(link: &Link, wait: &Wait<'_>) -> Result<Option<(Queue, Writer)>> {
    let mut packet = [0; 64];
    let Received::Packet { len, .. } = crate::group::receive(link, &mut packet, wait)? else { return Ok(None) };
    let mut reader = Reader(&packet[..len]);
    let [version, token] = reader.value()?;
    if version != VERSION {
        return Err(crate::group::other_version(version));
    }
    let stub = reader.bytes(1).and_then(|_tag| reader.stub())?;
    let hold = stub.redeem_in(&Group::visit(stub.group, wait)?, wait)?;
    Ok(Some((Queue::over(hold, wait)?, Writer { seat: stub.bearer, token })))
}
