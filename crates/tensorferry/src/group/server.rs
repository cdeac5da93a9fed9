//! The keeper's loop. It never waits for a lock: a stopped member may hold one, and be killed next.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use super::estate::Estate;
use super::protocol::{self, PACKET, Reply, Request};
use super::vault::Vault;
use crate::error::During;
use crate::os::{self, Handle, Link, Listener, Pollable, Presence, Received};
use crate::shared::{Control, Region, SWEEP_PERIOD, Sweep, Swept};
use crate::{Error, Result};

/// How soon work that met a busy lock, or a quarantine, is tried again.
const RETRY: Duration = Duration::from_millis(2);
/// How often a member with no lifeline is checked for its death.
const SILENCE_CHECK: Duration = Duration::from_millis(100);
/// The longest that a [`Request::Settle`] is kept waiting for such work.
const SETTLE_LIMIT: Duration = Duration::from_millis(200);

struct Client {
    link: Link,
    /// The token of the seat that this is the lifeline of, or zero.
    token: u32,
    presence: Option<Handle>,
    exit_watch: Option<Handle>,
    /// The key of a segment that it has deposited, and may be about to enter in the table.
    deposit: u32,
    settling_since: Option<Instant>,
}

impl From<Link> for Client {
    fn from(link: Link) -> Self {
        Self { link, token: 0, presence: None, exit_watch: None, deposit: 0, settling_since: None }
    }
}

struct Server {
    control: Region,
    control_handle: Handle,
    listener: Listener,
    clients: Vec<Client>,
    /// Members that have closed their lifelines, but can still read their tensors.
    silent: Vec<Client>,
    vault: Vault,
    estates: Vec<Estate>,
    sweep: Option<Sweep>,
    next_sweep: Instant,
    /// Whether the vault may hold handles that nothing needs.
    collect: bool,
}

/// Keeps the group that `founder` is about to found, until its last member is gone.
pub(crate) fn serve(founder: Link) -> Result<()> {
    let mut packet = [0; PACKET + 1];
    let control_handle = loop {
        match founder.receive(&mut packet) {
            Received::Packet { len, handle: Some(handle) } if Request::decode(&packet[..len]) == Ok(Request::Found) => {
                break handle;
            }
            Received::Packet { .. } => {
                return founder.send(&Reply::Refused.encode(), None).during("refuse the founder");
            }
            Received::Nothing => drop(os::wait_for_any(&[founder.source()], SWEEP_PERIOD)),
            Received::Closed => return Err(Error::Corrupt("the founder left before founding the group")),
        }
    };
    let control = Region::open(&control_handle)?;
    let listener = Listener::bind(&protocol::address(control.name())).during("listen for members")?;
    founder.send(&Reply::Done.encode(), None).during("answer the founder")?;
    let (clients, next_sweep) = (vec![founder.into()], Instant::now() + SWEEP_PERIOD);
    Server {
        control,
        control_handle,
        listener,
        clients,
        silent: Vec::new(),
        vault: Vault::default(),
        estates: Vec::new(),
        sweep: None,
        next_sweep,
        collect: false,
    }
    .run();
    Ok(())
}

impl Server {
    fn run(&mut self) {
        let (mut pause, mut can_accept) = (Duration::ZERO, true);
        while !(self.clients.is_empty() && self.silent.is_empty()) {
            let mut sources: Vec<_> = self.clients.iter().map(|client| client.link.source()).collect();
            sources.extend(can_accept.then(|| self.listener.source()));
            let ready = os::wait_for_any(&sources, pause);
            for index in (0..self.clients.len()).rev() {
                if ready[index] && !self.answer(index) {
                    self.silent.push(self.clients.swap_remove(index));
                }
            }
            let has_gone = |client: &mut Client| !client.presence.as_ref().is_some_and(Presence::lasts);
            for client in self.silent.extract_if(.., has_gone).collect::<Vec<_>>() {
                self.bury(client);
            }
            // After the closes: a member that connected for its child and then died leaves the group alive.
            can_accept = self.accept();
            pause = self.do_chores().min(if can_accept { Duration::MAX } else { RETRY });
        }
    }

    /// Says whether the backlog was emptied. It is not when descriptors have run out.
    fn accept(&mut self) -> bool {
        loop {
            match self.listener.accept() {
                Ok(link) => self.clients.push(link.into()),
                Err(error) if error.kind() == ErrorKind::PermissionDenied => return true,
                Err(error) => return error.kind() == ErrorKind::WouldBlock,
            }
        }
    }

    /// Deals with a client's packets, and says whether it is still connected.
    fn answer(&mut self, index: usize) -> bool {
        let client = &mut self.clients[index];
        let mut packet = [0; PACKET + 1];
        loop {
            let (request, handle) = match client.link.receive(&mut packet) {
                Received::Packet { len, handle } => (Request::decode(&packet[..len]), handle),
                Received::Nothing => return true,
                Received::Closed => return false,
            };
            let (reply, handle) = match (request, handle) {
                (Ok(Request::Join), _) => (Reply::Done, Some(&self.control_handle)),
                (Ok(Request::Fetch(key)), _) => {
                    self.vault.handle(key).map_or((Reply::Gone, None), |handle| (Reply::Done, Some(handle)))
                }
                (Ok(Request::Deposit(key)), Some(handle)) => {
                    self.vault.deposit(key, handle);
                    client.deposit = key;
                    (Reply::Done, None)
                }
                (Ok(Request::Deposit(_)), None) => (Reply::Full, None),
                (Ok(Request::Enrol(token)), _) if client.token == 0 => {
                    client.token = token;
                    continue;
                }
                (Ok(Request::WatchPresence), handle) => {
                    client.presence = handle;
                    continue;
                }
                (Ok(Request::WatchExit), handle) => {
                    client.exit_watch = handle;
                    continue;
                }
                (Ok(request @ (Request::Settle | Request::Trim)), _) => {
                    if request == Request::Trim {
                        self.sweep = Some(Sweep::of_everything());
                    }
                    client.settling_since = Some(Instant::now());
                    self.collect = true;
                    continue;
                }
                _ => (Reply::Refused, None),
            };
            // A client that cannot take its reply has gone, which the next receive shows.
            let _ = client.link.send(&reply.encode(), handle);
        }
    }

    fn bury(&mut self, client: Client) {
        self.collect |= client.deposit != 0;
        if let Some(member) = self.control.seat_of(client.token) {
            self.estates.push(Estate::open(&self.control, &self.vault, member, client.exit_watch));
            self.collect = true;
        }
    }

    /// Returns how long the loop may sleep.
    fn do_chores(&mut self) -> Duration {
        self.estates.retain_mut(|estate| !estate.settle(&self.control, &self.vault));
        if self.sweep.is_none() && Instant::now() >= self.next_sweep {
            self.sweep = Some(Sweep::of_idle_memory());
        }
        let mut sweeping = false;
        if let Some(sweep) = &mut self.sweep
            && let Some(tx) = self.control.begin(Control::KEEPER)
        {
            sweeping = sweep.step(tx, |index, pages| self.vault.discard(&self.control, index, pages)) == Swept::Partly;
            if !sweeping {
                (self.sweep, self.next_sweep, self.collect) = (None, Instant::now() + SWEEP_PERIOD, true);
            }
        }
        if self.collect
            && let Some(tx) = self.control.begin(Control::KEEPER)
        {
            self.vault.collect(&tx, self.clients.iter().map(|client| client.deposit));
            self.collect = false;
        }
        let unsettled = self.collect || self.sweep.is_some() || !self.estates.is_empty();
        for client in &mut self.clients {
            if client
                .settling_since
                .take_if(|since| !unsettled || (since.elapsed() > SETTLE_LIMIT && !sweeping))
                .is_some()
            {
                let _ = client.link.send(&Reply::Done.encode(), None);
            }
        }
        match (sweeping, unsettled) {
            // Long enough for the members that the step kept waiting to get the lock.
            (true, _) => RETRY / 10,
            (false, true) => RETRY,
            (false, false) if !self.silent.is_empty() => SILENCE_CHECK,
            (false, false) => self.next_sweep.saturating_duration_since(Instant::now()),
        }
    }
}
