//! Transactions on the control region.
//!
//! A word's old value is logged before the word changes, and one store that empties the log
//! commits. Wherever the owner is killed, replaying the log backwards restores the last committed
//! state. A transaction that moves a queue's end commits with that move instead: it names the
//! move in the log, and the keeper looks at the queue to tell whether it happened.

use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::control::{Wide, Word};
use super::lock::Guard;
use super::{Control, End, Id, MemberId, NONE, Position, QueueHeader};
use crate::testing::kill_point;

/// The most blocks that one message may refer to.
pub(crate) const MAX_CLAIMS: usize = 1 << 18;
/// Adding or taking a claim changes fewer than 16 words.
const PER_CLAIM: usize = 16;
/// Covers the transactions that work through a long list in steps, and the rest of any other.
const PER_STEP: usize = 32 << 10;
const CAPACITY: usize = PER_CLAIM * MAX_CLAIMS + PER_STEP;

#[repr(C)]
pub(super) struct Journal {
    len: AtomicU32,
    /// The queue whose move commits this transaction, if any; then which end, and to where.
    queue: AtomicU32,
    end: AtomicU32,
    position: AtomicU64,
    /// A word's index in the control region, shifted left, and its old value.
    entries: [AtomicU64; CAPACITY],
}

impl Journal {
    /// The entries that a transaction can need while there are this many descriptors, and so at most as many claims.
    pub(super) fn room_for(&self, descriptors: usize) -> &[AtomicU64] {
        &self.entries[..PER_CLAIM * descriptors.min(MAX_CLAIMS) + PER_STEP]
    }
}

/// The control region's lock. Dropping it without a commit undoes its changes.
pub(crate) struct Tx<'a> {
    control: &'a Control,
    _guard: Guard<'a>,
}

impl Control {
    /// Starts a transaction, unless the lock stays busy for a moment.
    pub fn begin(&self, owner: MemberId) -> Option<Tx<'_>> {
        self.lock.try_lock(owner).map(|guard| Tx { control: self, _guard: guard })
    }

    /// Settles the transaction of `dead`, if it had one, and frees the lock.
    ///
    /// This must precede the repair of any queue: the lock that `dead` holds on the queue's end
    /// is what keeps that end where `dead` left it.
    pub fn repair<'q>(&self, dead: MemberId, header: impl Fn(Id) -> Option<&'q QueueHeader>) {
        if self.lock.is_held_by(dead) {
            let journal = &self.journal;
            let end = if journal.end.load(Acquire) == End::Head as u32 { End::Head } else { End::Tail };
            let queue = Some(journal.queue.load(Acquire)).filter(|queue| *queue != NONE).and_then(header);
            if queue.is_some_and(|queue| queue.position(end).0 == journal.position.load(Acquire)) {
                journal.len.store(0, Release);
            }
            self.undo();
            journal.queue.store(NONE, Release);
        }
        self.lock.repair(dead);
    }

    fn undo(&self) {
        // SAFETY: the region consists of atomics. The 64-bit ones are never named by the log.
        let words =
            unsafe { std::slice::from_raw_parts((&raw const *self).cast::<AtomicU32>(), size_of::<Self>() / 4) };
        let len = self.journal.len.load(Acquire) as usize;
        for entry in self.journal.entries[..len].iter().rev() {
            let entry = entry.load(Acquire);
            words[(entry >> 32) as usize].store(entry as u32, Release);
            kill_point("undid a change");
        }
        self.journal.len.store(0, Release);
    }
}

impl Tx<'_> {
    pub fn set(&self, word: &Word, value: u32) {
        let old = word.get();
        if old == value {
            return;
        }
        let journal = &self.control.journal;
        let index = (&raw const *word as usize - &raw const *self.control as usize) / 4;
        let len = journal.len.load(Relaxed);
        debug_assert!((len as usize) < journal.room_for(self.committed.load(Relaxed) as usize).len());
        // Release stores keep these three in order, for the keeper that may come after a kill.
        journal.entries[len as usize].store((index as u64) << 32 | u64::from(old), Release);
        journal.len.store(len + 1, Release);
        kill_point("logged a change");
        word.0.store(value, Release);
        kill_point("made a change");
    }

    pub(super) fn add(&self, counter: &Wide, change: i64) {
        let value = counter.get().wrapping_add_signed(change);
        self.set(&counter.0[0], value as u32);
        self.set(&counter.0[1], (value >> 32) as u32);
    }

    pub fn commit(self) {
        self.control.journal.len.store(0, Release);
        kill_point("committed");
    }

    /// Commits by moving one end of a queue, whose lock the caller holds.
    pub fn commit_by_move(self, queue: Id, header: &QueueHeader, end: End, to: Position) {
        let journal = &self.control.journal;
        journal.end.store(end as u32, Release);
        journal.position.store(to.0, Release);
        journal.queue.store(queue, Release);
        kill_point("named a move");
        header.advance(end, to);
        journal.len.store(0, Release);
        kill_point("committed a move");
        journal.queue.store(NONE, Release);
    }
}

impl Deref for Tx<'_> {
    type Target = Control;

    fn deref(&self) -> &Control {
        self.control
    }
}

impl Drop for Tx<'_> {
    fn drop(&mut self) {
        if self.control.journal.len.load(Relaxed) != 0 {
            self.control.undo();
        }
    }
}
