//! This process's membership of one group.

use std::io::ErrorKind;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use super::protocol::{self, PACKET, Reply, Request, Unreadable};
use crate::error::During;
use crate::os::{self, Guarded, Handle, Link, Pollable, Presence, Received};
use crate::shared::{Control, Lock, MemberId, Region, Tx, VERSION};
use crate::testing::kill_point;
use crate::{Error, Result, Wait};

/// With no keeper, a lock that stays busy this long is taken to have a dead owner.
const ORPHANED_LOCK: Duration = Duration::from_secs(1);
/// The id of a forked child that could not be given a seat.
const SEATLESS: MemberId = MemberId::MAX;

/// A seat, and the connection that keeps it.
pub(crate) struct Enrolment {
    pub seat: MemberId,
    pub lifeline: Link,
}

impl Enrolment {
    /// The keeper learns the token first, so the seat is released wherever this process dies.
    fn new(control: &Control, lifeline: Link, pid: u32) -> Result<Self> {
        let token = control.serial();
        lifeline.send(&Request::Enrol(token).encode(), None).map_err(|_| Error::KeeperLost)?;
        kill_point("announced a seat");
        let seat = control.take_seat(token, pid)?;
        kill_point("took a seat");
        Ok(Self { seat, lifeline })
    }
}

struct Lifeline {
    /// First, so that it has ended by the time that the link closes.
    _presence: Option<Presence>,
    link: Link,
}

impl From<Link> for Lifeline {
    /// With no descriptor to spare for a presence, the link alone says that this process is alive.
    fn from(link: Link) -> Self {
        let presence = Presence::new()
            .ok()
            .filter(|(_, handle)| link.send(&Request::WatchPresence.encode(), Some(handle)).is_ok());
        Self { _presence: presence.map(|(presence, _)| presence), link }
    }
}

pub(crate) struct Member {
    pub control: Region,
    seat: AtomicU32,
    /// Absent in a seatless child.
    lifeline: Guarded<Option<Lifeline>>,
    keeper_lost: AtomicBool,
}

impl Member {
    /// Starts a keeper and a new group.
    pub fn found(budget: u64, wait: &Wait<'_>) -> Result<Self> {
        let (control, handle) = Region::create(os::random().during("name the group")?, budget)?;
        let link = wait.detached(start_keeper)?;
        exchange(&link, Request::Found, Some(&handle), wait)?;
        Self::new(control, link)
    }

    pub fn join(name: u128, wait: &Wait<'_>) -> Result<Self> {
        let link = connect(name, || true, wait)?;
        let handle =
            exchange(&link, Request::Join, None, wait)?.ok_or(Error::Corrupt("the keeper sent no control region"))?;
        Self::new(Region::open(&handle)?, link)
    }

    fn new(control: Region, link: Link) -> Result<Self> {
        let Enrolment { seat, lifeline } = Enrolment::new(&control, link, std::process::id())?;
        Ok(Self {
            control,
            seat: seat.into(),
            lifeline: Guarded::new(Some(lifeline.into())),
            keeper_lost: false.into(),
        })
    }

    pub fn seat(&self) -> Result<MemberId> {
        match self.seat.load(Relaxed) {
            SEATLESS => Err(Error::KeeperLost),
            seat => Ok(seat),
        }
    }

    /// Takes a further seat, for a process that does not exist yet.
    pub fn enrol_another(&self) -> Result<Enrolment> {
        Enrolment::new(&self.control, self.connect(&Wait::forever())?, 0)
    }

    /// In a forked child, moves to the seat that the parent took for it, if it could.
    pub fn move_to(&self, enrolment: Option<Enrolment>) {
        self.seat.store(enrolment.as_ref().map_or(SEATLESS, |enrolment| enrolment.seat), Relaxed);
        self.lifeline.with(|lifeline| {
            // The parent's goes first, which frees a descriptor.
            *lifeline = None;
            *lifeline = enrolment.map(|Enrolment { seat, lifeline }| {
                self.control.members[seat as usize].pid.store(std::process::id(), Relaxed);
                lifeline.adopt();
                lifeline.into()
            });
        });
    }

    /// Asks the kernel whether the keeper is still there.
    pub fn has_keeper(&self) -> bool {
        let is_closed = |lifeline: &Lifeline| os::wait_for_any(&[lifeline.link.source()], Duration::ZERO) == [true];
        if self.lifeline.with(|lifeline| lifeline.as_ref().is_none_or(is_closed)) {
            self.keeper_lost.store(true, Relaxed);
        }
        self.had_keeper()
    }

    /// Whether the keeper was there when last asked.
    pub fn had_keeper(&self) -> bool {
        !self.keeper_lost.load(Relaxed) && self.seat().is_ok()
    }

    /// Has the keeper release nothing of this process until its GPU work has stopped too.
    pub fn request_quarantine(&self) -> Result<()> {
        let watch = os::exit_watch().during("watch this process")?;
        // Without a keeper, nothing is ever released.
        self.lifeline.with(|lifeline| {
            drop(lifeline.as_ref().map(|lifeline| lifeline.link.send(&Request::WatchExit.encode(), Some(&watch))))
        });
        Ok(())
    }

    /// Gives a segment's handle to the keeper. Its key must be in the table before the link is dropped.
    pub fn deposit(&self, handle: &Handle, wait: &Wait<'_>) -> Result<(u32, Link)> {
        let key = self.control.serial();
        let (link, _) = self.ask(Request::Deposit(key), Some(handle), wait)?;
        kill_point("deposited a segment");
        Ok((key, link))
    }

    /// The handle of a segment, unless it has been retired.
    pub fn fetch(&self, key: u32, wait: &Wait<'_>) -> Result<Option<Handle>> {
        Ok(self.ask(Request::Fetch(key), None, wait)?.1)
    }

    /// Waits until the keeper, if there is one, has dealt with the deaths and retirements so far.
    /// With `trim`, it also gives back all free memory.
    pub fn settle(&self, trim: bool, wait: &Wait<'_>) -> Result<()> {
        match self.ask(if trim { Request::Trim } else { Request::Settle }, None, wait) {
            Ok(_) | Err(Error::KeeperLost) => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn connect(&self, wait: &Wait<'_>) -> Result<Link> {
        connect(self.control.name(), || self.has_keeper(), wait)
    }

    /// Each request has a connection of its own, so it can be abandoned at any point.
    fn ask(&self, request: Request, handle: Option<&Handle>, wait: &Wait<'_>) -> Result<(Link, Option<Handle>)> {
        let answer =
            self.connect(wait).and_then(|link| exchange(&link, request, handle, wait).map(|handle| (link, handle)));
        if let Err(Error::KeeperLost) = answer {
            self.keeper_lost.store(true, Relaxed);
        }
        answer
    }

    /// Sleeps one slice for `lock`, which has been busy `since` then.
    pub fn wait_for(&self, lock: &Lock, since: Instant, wait: &Wait<'_>) -> Result<()> {
        if since.elapsed() > ORPHANED_LOCK && !self.has_keeper() {
            return Err(Error::KeeperLost);
        }
        let slice = wait.slice_with_grace(since)?;
        wait.detached(|| lock.wait(slice));
        Ok(())
    }

    /// Starts a transaction, waiting for the lock. The caller must hold no other.
    pub fn begin(&self, wait: &Wait<'_>) -> Result<Tx<'_>> {
        let mut since = None;
        loop {
            if let Some(tx) = self.control.begin(self.seat()?) {
                return Ok(tx);
            }
            self.wait_for(&self.control.lock, *since.get_or_insert_with(Instant::now), wait)?;
        }
    }
}

/// Starts a keeper, and returns the founder's connection to it.
fn start_keeper() -> Result<Link> {
    let started = match os::helper_command() {
        Some(mut command) => os::start_daemon(&mut command),
        None => Link::pair().and_then(|(near, far)| {
            std::thread::Builder::new().name("tensorferry".into()).spawn(|| super::serve(far))?;
            Ok(near)
        }),
    };
    started.during("start the group's keeper")
}

/// Waits for its turn at a crowded door, for as long as the keeper `is_there`.
pub(super) fn connect(name: u128, is_there: impl Fn() -> bool, wait: &Wait<'_>) -> Result<Link> {
    let since = Instant::now();
    loop {
        let error = match Link::connect(&protocol::address(name)) {
            Ok(link) => return Ok(link),
            Err(error) => error,
        };
        match error.kind() {
            ErrorKind::WouldBlock if is_there() => {
                let pause = wait.slice_with_grace(since)?.min(since.elapsed());
                wait.detached(|| std::thread::sleep(pause));
            }
            ErrorKind::WouldBlock | ErrorKind::ConnectionRefused => return Err(Error::KeeperLost),
            ErrorKind::PermissionDenied => return Err(Error::Refused(format!("refusing the group's keeper: {error}"))),
            _ => return Err(error).during("connect to the group's keeper"),
        }
    }
}

/// Sends a request and waits for its reply. The handle is absent if none was asked for, or it is gone.
pub(super) fn exchange(
    link: &Link,
    request: Request,
    handle: Option<&Handle>,
    wait: &Wait<'_>,
) -> Result<Option<Handle>> {
    match link.send(&request.encode(), handle) {
        Err(error) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => {
            return Err(Error::KeeperLost);
        }
        sent => sent.during("reach the group's keeper")?,
    }
    let mut packet = [0; PACKET + 1];
    let Received::Packet { len, handle } = receive(link, &mut packet, wait)? else { return Err(Error::KeeperLost) };
    let without_handle = |action| Err(std::io::Error::other(os::NO_HANDLE_CAUSE)).during(action);
    match Reply::decode(&packet[..len]) {
        Ok(Reply::Done) if handle.is_none() && matches!(request, Request::Join | Request::Fetch(_)) => {
            without_handle("receive shared memory")
        }
        Ok(Reply::Done | Reply::Gone) => Ok(handle),
        Ok(Reply::Full) => without_handle("give shared memory to the group's keeper"),
        Err(Unreadable::Version(theirs)) => Err(other_version(theirs)),
        Ok(Reply::Refused) | Err(Unreadable::Malformed) => {
            Err(Error::Corrupt("the keeper and this process did not understand each other"))
        }
    }
}

/// Waits for a packet, or for the link to close.
pub(crate) fn receive(link: &Link, packet: &mut [u8], wait: &Wait<'_>) -> Result<Received> {
    let since = Instant::now();
    loop {
        match link.receive(packet) {
            Received::Nothing => {
                let slice = wait.slice_with_grace(since)?;
                wait.detached(|| os::wait_for_any(&[link.source()], slice));
            }
            received => return Ok(received),
        }
    }
}

pub(crate) fn other_version(theirs: u32) -> Error {
    Error::Refused(format!(
        "the group speaks tensorferry protocol version {theirs}, and this process version {VERSION}; install the same release for both"
    ))
}
