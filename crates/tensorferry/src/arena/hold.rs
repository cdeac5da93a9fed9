//! This process's references to blocks.
//!
//! The group records one reference per member and block. The ledger counts the [`Hold`]s behind
//! each, and its lock is held whenever that record changes, so the two always agree.
//! Locks are taken in the order: ledger, a queue's end, the group.

use std::collections::hash_map::Entry;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{Group, Span, Stall};
use crate::os::{self, Guarded};
use crate::shared::{Id, Kind, NONE, Space};
use crate::{Result, Wait};

/// How long a destructor waits for the group's lock before it leaves the release to a later call.
const PATIENCE: Duration = Duration::from_millis(100);

/// How many blocks one transaction allocates or releases.
pub(super) const PER_STEP: usize = 64;

type Key = (usize, Id);

struct Count {
    holds: usize,
    /// Tells these holds from older ones with the same id, which a fork has disowned.
    fork_depth: u32,
}

pub(crate) struct Ledger {
    /// A count of zero means that the block is in `overdue`.
    counts: FxHashMap<Key, Count>,
    overdue: Vec<(Group, Id)>,
}

static LEDGER: Guarded<Ledger> =
    Guarded::new(Ledger { counts: FxHashMap::with_hasher(FxBuildHasher), overdue: Vec::new() });
static ANY_OVERDUE: AtomicBool = AtomicBool::new(false);

/// Keeps a block from being freed. It must not be dropped under the ledger's lock.
pub(crate) struct Hold {
    pub group: Group,
    pub id: Id,
    fork_depth: u32,
}

/// Holds that are let go of together, which takes the locks once for many.
#[derive(Default)]
pub(crate) struct Holds(pub Vec<Hold>);

impl Ledger {
    pub fn with<T>(work: impl FnOnce(&mut Self) -> T) -> T {
        LEDGER.with(work)
    }

    /// Counts a hold that a committed transaction has recorded for this member.
    pub fn adopt(&mut self, group: &Group, id: Id) -> Hold {
        let count = self.counts.entry((group.key(), id)).or_insert(Count { holds: 0, fork_depth: os::fork_depth() });
        count.holds += 1;
        Hold { group: group.clone(), id, fork_depth: count.fork_depth }
    }

    /// The blocks of `group` that this process holds, or has yet to release.
    pub(super) fn held(&self, group: &Group) -> Vec<Id> {
        self.counts.keys().filter(|(key, _)| *key == group.key()).map(|(_, id)| *id).collect()
    }

    /// In a forked child, makes the holds on `ids` do nothing.
    pub(super) fn disown(&mut self, group: &Group, ids: &[Id]) {
        for id in ids {
            self.counts.remove(&(group.key(), *id));
        }
    }

    /// Whether nothing else in any process refers to the block. Once true, only `hold` can change that.
    pub(super) fn is_last(&self, hold: &Hold) -> bool {
        let is_last_here = self.counts.get(&(hold.group.key(), hold.id)).is_some_and(|count| count.holds == 1);
        // Under the group's lock, because a release that is not committed may be undone.
        let is_only = || hold.group.control().references(hold.id) == 1;
        is_last_here && is_only() && hold.group.try_begin().is_ok_and(|_tx| is_only())
    }

    /// Ends those of `holds` that are on plain blocks of the first one's group, unless its lock is busy. They then name no block.
    fn end_all(&mut self, holds: &mut [Hold]) {
        let group = holds[0].group.clone();
        let (Ok(seat), Ok(tx)) = (group.member.seat(), group.try_begin()) else { return };
        for hold in holds.iter_mut().filter(|hold| hold.group == group) {
            let Entry::Occupied(mut count) = self.counts.entry((group.key(), hold.id)) else { continue };
            if count.get().fork_depth != hold.fork_depth || !tx.descriptor(hold.id).is(Kind::Block) {
                continue;
            }
            count.get_mut().holds -= 1;
            // A plain block has no claims, so one call releases it.
            if count.get().holds == 0 && tx.release(seat, hold.id) {
                count.remove();
            }
            hold.id = NONE;
        }
        tx.commit();
    }

    /// Releases the block if nothing holds it. It fails if the group's lock stays busy.
    fn release(&mut self, group: &Group, id: Id) -> bool {
        let Entry::Occupied(entry) = self.counts.entry((group.key(), id)) else { return true };
        if entry.get().holds > 0 {
            return true;
        }
        while let Ok(seat) = group.member.seat() {
            let Some(tx) = group.control().begin(seat) else { return false };
            let done = tx.release(seat, id);
            tx.commit();
            if done {
                break;
            }
        }
        entry.remove();
        true
    }
}

/// Retries the releases that destructors gave up on.
#[inline]
pub(super) fn release_overdue() {
    if ANY_OVERDUE.load(Relaxed) {
        Ledger::with(|ledger| {
            while let Some((group, id)) = ledger.overdue.pop() {
                if !ledger.release(&group, id) {
                    return ledger.overdue.push((group, id));
                }
            }
            ANY_OVERDUE.store(false, Relaxed);
        });
    }
}

impl Hold {
    pub fn segment(&self) -> u32 {
        self.group.control().descriptor(self.id).segment.get()
    }

    pub fn space(&self) -> Space {
        self.group.control().segment_of(self.id).space()
    }

    /// Whether nothing else in any process refers to the block.
    pub fn is_last(&self) -> bool {
        Ledger::with(|ledger| ledger.is_last(self))
    }

    /// Where the block is, mapping its segment if need be.
    pub fn span(&self, wait: &Wait<'_>) -> Result<Span> {
        self.group.retry(wait, || self.group.span(self.id) as Result<_, Stall<'_>>)
    }
}

impl Clone for Hold {
    fn clone(&self) -> Self {
        Ledger::with(|ledger| ledger.adopt(&self.group, self.id))
    }
}

impl Drop for Holds {
    fn drop(&mut self) {
        for holds in self.0.chunks_mut(PER_STEP).filter(|holds| holds.len() > 1) {
            Ledger::with(|ledger| ledger.end_all(holds));
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let (group, id) = (&self.group, self.id);
        if id == NONE {
            return;
        }
        let released = Ledger::with(|ledger| {
            let count = ledger.counts.get_mut(&(group.key(), id)).filter(|count| count.fork_depth == self.fork_depth);
            let Some(count) = count else { return true };
            count.holds -= 1;
            ledger.release(group, id)
        });
        if released {
            return release_overdue();
        }
        // If releases are overdue already, the lock's owner is stopped or dead, and waiting again is no use.
        let start = Instant::now();
        while let Some(left) = PATIENCE.checked_sub(start.elapsed()).filter(|_| !ANY_OVERDUE.load(Relaxed)) {
            group.control().lock.wait(left);
            if Ledger::with(|ledger| ledger.release(group, id)) {
                return;
            }
        }
        Ledger::with(|ledger| {
            ledger.overdue.push((group.clone(), id));
            ANY_OVERDUE.store(true, Relaxed);
        });
    }
}
