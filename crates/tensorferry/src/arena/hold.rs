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
use crate::os::Guarded;
use crate::shared::{Id, Space};
use crate::{Result, Wait};

/// How long a destructor waits for the group's lock before it leaves the release to a later call.
const PATIENCE: Duration = Duration::from_millis(100);

type Key = (usize, Id);

pub(crate) struct Ledger {
    /// A count of zero means that the block is in `overdue`.
    counts: FxHashMap<Key, usize>,
    overdue: Vec<(Group, Id)>,
}

static LEDGER: Guarded<Ledger> =
    Guarded::new(Ledger { counts: FxHashMap::with_hasher(FxBuildHasher), overdue: Vec::new() });
static ANY_OVERDUE: AtomicBool = AtomicBool::new(false);

/// Keeps a block from being freed. It must not be dropped under the ledger's lock.
pub(crate) struct Hold {
    pub group: Group,
    pub id: Id,
}

impl Ledger {
    pub fn with<T>(work: impl FnOnce(&mut Self) -> T) -> T {
        LEDGER.with(work)
    }

    /// Counts a hold that a committed transaction has recorded for this member.
    pub fn adopt(&mut self, group: &Group, id: Id) -> Hold {
        *self.counts.entry((group.key(), id)).or_default() += 1;
        Hold { group: group.clone(), id }
    }

    /// The blocks of `group` that this process holds.
    pub(super) fn held(&self, group: &Group) -> Vec<Id> {
        self.counts
            .iter()
            .filter(|((key, _), count)| *key == group.key() && **count > 0)
            .map(|((_, id), _)| *id)
            .collect()
    }

    /// Releases the block if nothing holds it. It fails if the group's lock stays busy.
    fn release(&mut self, group: &Group, id: Id) -> bool {
        let Entry::Occupied(entry) = self.counts.entry((group.key(), id)) else { return true };
        if *entry.get() > 0 {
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

    /// Where the block is, mapping its segment if need be.
    pub fn span(&self, wait: &Wait<'_>) -> Result<Span> {
        self.group.retry(wait, || self.group.span(self.id) as Result<_, Stall<'_>>)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let (group, id) = (&self.group, self.id);
        let released = Ledger::with(|ledger| {
            ledger.counts.entry((group.key(), id)).and_modify(|count| *count -= 1);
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
