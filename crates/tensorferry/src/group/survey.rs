//! Looking at this user's groups from outside.
//!
//! A survey takes no seat and no lock, so it disturbs nobody and works while a member is stopped.
//! What it reads may be changing, so it checks every index, and its totals may be off for a moment.

use std::collections::BTreeMap;
use std::time::Duration;

use super::member::{connect, exchange};
use super::protocol::{self, Request};
use super::vault::Vault;
use crate::error::During;
use crate::shared::{Control, Id, Kind, Lane, Position, Region};
use crate::{Error, Result, Wait, cuda, os};

/// How long a keeper is given to answer.
const PATIENCE: Duration = Duration::from_secs(1);

/// The memory that something keeps in use. A block counts for each of its holders.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Holdings {
    /// On the host.
    pub host_bytes: u64,
    /// On each GPU, by its UUID. Memory that cannot be shared is not seen.
    pub device_bytes: BTreeMap<String, u64>,
}

/// A queue, as a survey found it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QueueSurvey {
    /// Tells it from the group's other queues.
    pub id: u32,
    /// Its unread messages.
    pub depth: u32,
    /// The most that it takes; zero for no limit.
    pub capacity: u32,
    /// The processes that have it open.
    pub pids: Vec<u32>,
    /// What its messages hold.
    pub holdings: Holdings,
}

/// A group, as a survey found it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Survey {
    /// The number that names it, in hexadecimal.
    pub name: String,
    /// Why nothing more is known, if so.
    pub error: Option<String>,
    /// The most host memory that it may use.
    pub budget: u64,
    /// What is in use, each block counted once.
    pub in_use: Holdings,
    /// That, and what is free but not yet given back.
    pub reserved: Holdings,
    /// Each process, by its id.
    pub members: Vec<(u32, Holdings)>,
    /// Its queues.
    pub queues: Vec<QueueSurvey>,
    /// What is kept for pickles that nobody has opened.
    pub tickets: Holdings,
}

/// Surveys every group of this user on this machine.
pub fn survey() -> Result<Vec<Survey>> {
    let mut names: Vec<_> =
        os::doors().during("list the groups")?.iter().filter_map(|door| protocol::name_at(door)).collect();
    names.sort_unstable();
    names.dedup();
    let one = |name: u128| match visit(name) {
        Ok(survey) => Some(Survey { name: format!("{name:032x}"), ..survey }),
        // It has just ended, or is another user's.
        Err(Error::KeeperLost) => None,
        Err(Error::Refused(why)) if !why.contains("protocol version") => None,
        Err(error) => {
            Some(Survey { name: format!("{name:032x}"), error: Some(error.to_string()), ..Survey::default() })
        }
    };
    Ok(names.into_iter().filter_map(one).collect())
}

fn visit(name: u128) -> Result<Survey> {
    let wait = Wait::timeout(PATIENCE);
    let link = connect(name, || true, &wait)?;
    let control = Region::open(&exchange(&link, Request::Join, None, &wait)?.ok_or(Error::KeeperLost)?)?;
    let of_kind =
        |kind| control.used_descriptors().filter(move |(_, descriptor)| descriptor.is(kind)).map(|(id, _)| id);
    let cargo = |holder: Id| control.claims(holder, Lane::Cargo).chain(control.claims(holder, Lane::Chunks));
    let mut survey = Survey {
        budget: control.budget(),
        tickets: holdings(&control, of_kind(Kind::Ticket).flat_map(cargo)),
        ..Survey::default()
    };
    (survey.in_use.host_bytes, survey.reserved.host_bytes) = (control.charged(), control.resident());
    for heap in control.gpu_spaces().map(|space| control.heap(space)) {
        survey.in_use.device_bytes.insert(cuda::spell(heap.uuid()), heap.used.get());
        survey.reserved.device_bytes.insert(cuda::spell(heap.uuid()), heap.capacity.get());
    }
    let processes: Vec<_> = control.processes().collect();
    survey.members = processes.iter().map(|(seat, pid)| (*pid, holdings(&control, control.held_by(*seat)))).collect();
    let mut vault = Vault::default();
    for id in of_kind(Kind::Queue) {
        let key = control.segment_of(id).key.get();
        if vault.handle(key).is_none() {
            exchange(&link, Request::Fetch(key), None, &wait)?
                .into_iter()
                .for_each(|handle| vault.deposit(key, handle));
        }
        survey.queues.extend(vault.queue(&control, id).map(|queue| QueueSurvey {
            id,
            depth: queue.len(),
            capacity: Some(queue.capacity()).filter(|capacity| *capacity != Position::MAX_LEN).unwrap_or(0),
            pids: processes.iter().filter(|(seat, _)| control.holds(*seat, id)).map(|(_, pid)| *pid).collect(),
            holdings: holdings(&control, cargo(id)),
        }));
    }
    Ok(survey)
}

fn holdings(control: &Control, ids: impl Iterator<Item = Id>) -> Holdings {
    let (mut host_bytes, mut by_space) = (0, BTreeMap::new());
    for id in ids.filter(|id| control.descriptor(*id).is(Kind::Block) || control.descriptor(*id).is(Kind::Slice)) {
        let (space, bytes) = (control.segment_of(id).space(), control.descriptor(id).bytes() as u64);
        if space.is_gpu() {
            *by_space.entry(control.heap(space).uuid()).or_default() += bytes;
        } else if space.is_host() {
            host_bytes += bytes;
        }
    }
    Holdings {
        host_bytes,
        device_bytes: by_space.into_iter().map(|(uuid, bytes)| (cuda::spell(uuid), bytes)).collect(),
    }
}
