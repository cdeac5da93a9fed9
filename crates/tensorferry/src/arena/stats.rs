//! Reports on memory, and giving it back on request.

use std::time::Duration;

use super::{Group, loans, parking, private};
use crate::cuda::Gpu;
use crate::error::{COMMIT_REMEDY, size};
use crate::shared::{Control, Exhausted, Id, Kind, Space};
use crate::{Error, Result, Wait, os};

/// Long enough for an idle GPU to pass a mark, so that a report does not depend on its timing.
const SETTLE: Duration = Duration::from_millis(20);
const HOLDERS_NAMED: usize = 8;

/// The memory of all the groups that this process belongs to, counting every member's.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Host memory in tensors and large messages, whether held or queued.
    pub host_bytes_in_use: u64,
    /// Host memory that may be resident: in use, in queues, or free and not yet given back.
    pub host_bytes_reserved: u64,
    /// The most that `host_bytes_in_use` and `queue_bytes` may add up to.
    pub host_bytes_budget: u64,
    /// Host memory in the queues' own logs, which carry the small messages.
    pub queue_bytes: u64,
    /// GPU memory in tensors. Where it cannot be shared, only this process's is counted.
    pub device_bytes_in_use: u64,
    /// GPU memory in segments.
    pub device_bytes_reserved: u64,
    /// Of the bytes in use, those that this process has dropped but its GPU work may still read.
    pub parked_bytes: u64,
    /// The processes that are members.
    pub members: u64,
}

/// Reports on memory, after letting go of what has become free. It founds no group.
pub fn stats(wait: &Wait<'_>) -> Result<Stats> {
    let mut stats = Stats::default();
    for group in settled_groups(false, wait)? {
        let tx = group.member.begin(wait)?;
        stats.host_bytes_in_use += tx.heap(Space::HOST).used.get();
        stats.queue_bytes += tx.heap(Space::QUEUE).used.get();
        stats.host_bytes_reserved += tx.resident();
        stats.host_bytes_budget = stats.host_bytes_budget.saturating_add(tx.budget());
        stats.members += tx.processes().count() as u64;
        for heap in tx.gpu_spaces().map(|space| tx.heap(space)) {
            stats.device_bytes_in_use += heap.used.get();
            stats.device_bytes_reserved += heap.capacity.get();
        }
    }
    let (used, reserved) = private::bytes();
    stats.device_bytes_in_use += used;
    stats.device_bytes_reserved += reserved;
    stats.parked_bytes = parking::bytes() as u64;
    Ok(stats)
}

/// Gives free memory back to the system now, rather than after a few idle seconds.
pub fn trim(wait: &Wait<'_>) -> Result<()> {
    settled_groups(true, wait).map(drop)
}

fn settled_groups(trim: bool, wait: &Wait<'_>) -> Result<Vec<Group>> {
    let mut groups = Group::all();
    groups.retain(|group| group.member.seat().is_ok());
    groups.iter().for_each(|group| group.do_chores(wait));
    parking::drain_for(SETTLE, wait);
    groups.iter().try_for_each(|group| group.member.settle(false, wait))?;
    loans::review(true);
    for group in groups.iter().filter(|_| trim) {
        private::sweep(true);
        group.member.settle(true, wait)?;
        group.unmap_retired(wait);
        parking::drain_for(SETTLE, wait);
    }
    Ok(groups)
}

impl Group {
    /// The error for `len` bytes that a space has no room for, or a GPU for private memory.
    pub(super) fn out_of_memory(
        &self,
        place: Result<Space, &'static Gpu>,
        len: usize,
        exhausted: Exhausted,
        wait: &Wait<'_>,
    ) -> Error {
        let report = || {
            let gpu = place.map_or_else(|gpu| Ok(Some(gpu)), |space| self.gpu_of(space, wait))?;
            let gpu = gpu.map(|gpu| gpu.memory().map(|memory| (gpu.index, memory))).transpose()?;
            let tx = self.member.begin(wait)?;
            let (limit, remedy) = match gpu {
                _ if exhausted == Exhausted::Commit => (
                    format!("of shared memory: {}, and this group has {}", os::OUT_OF_COMMIT, size(tx.resident())),
                    COMMIT_REMEDY,
                ),
                Some((index, (free, total))) => (
                    format!(
                        "on cuda:{index}: {} of its {} is free, and this group uses {}",
                        size(free as u64),
                        size(total as u64),
                        size(place.map_or(private::bytes().0, |space| tx.heap(space).used.get()))
                    ),
                    "Drop tensors, bound the queues with maxsize, or free other GPU memory",
                ),
                None => (
                    format!(
                        "of shared memory: {} of the group's budget of {} is in use",
                        size(tx.charged()),
                        size(tx.budget())
                    ),
                    "Drop tensors, bound the queues with maxsize, or raise TENSORFERRY_MAX_BYTES",
                ),
            };
            let holders = match place {
                Ok(space) => holders(&tx, if space.is_gpu() { space } else { Space::HOST }),
                Err(_) => format!(
                    "this process, which has {} parked until the GPU has finished with it",
                    size(parking::bytes() as u64)
                ),
            };
            Ok(Error::OutOfMemory(format!(
                "cannot allocate {} {limit}. Held by: {holders}. {remedy}",
                size(len as u64)
            )))
        };
        report().unwrap_or_else(|error: Error| error)
    }
}

fn holders(control: &Control, space: Space) -> String {
    let bytes = |id: Id| {
        let counts = control.descriptor(id).is(Kind::Block) && control.segment_of(id).space() == space;
        if counts { control.descriptor(id).bytes() as u64 } else { 0 }
    };
    let claims = control.used_descriptors().filter(|(_, claim)| claim.is(Kind::Claim));
    let mut holders: Vec<(String, u64)> = control
        .processes()
        .map(|(member, pid)| (format!("process {pid}"), control.held_by(member).map(bytes).sum()))
        .collect();
    holders.push((
        "unread messages and unopened handles".into(),
        claims.map(|(_, claim)| bytes(claim.target.get())).sum(),
    ));
    holders.push((
        "small messages in queues".into(),
        if space.is_gpu() { 0 } else { control.heap(Space::QUEUE).used.get() },
    ));
    holders.push(("blocks parked here until the GPU has finished with them".into(), parking::bytes() as u64));
    holders.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
    let named: Vec<_> = holders
        .iter()
        .take(HOLDERS_NAMED)
        .filter(|(_, bytes)| *bytes > 0)
        .map(|(who, bytes)| format!("{who}, {}", size(*bytes)))
        .collect();
    if named.is_empty() { "nobody".into() } else { named.join("; ") }
}
