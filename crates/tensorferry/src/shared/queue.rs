//! The header of a queue: where its ends are, and who is moving them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::control::{Line, MAX_DESCRIPTORS};
use super::{Id, Lock, MemberId, Signal};
use crate::testing::kill_point;

const ID_BITS: u32 = MAX_DESCRIPTORS.ilog2();
const OFFSET_BITS: u32 = 13;
const COUNT_BITS: u32 = 64 - ID_BITS - OFFSET_BITS;

/// A place in a queue's log, and the number of messages before it, in one word so that one store moves both.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) struct Position(pub(super) u64);

impl Position {
    /// Offsets are multiples of this.
    pub const ALIGN: usize = 64;
    /// Counts wrap, so no queue may hold more messages than this.
    pub const MAX_LEN: u32 = (1 << COUNT_BITS) - 1;

    pub fn new(chunk: Id, offset: usize, count: u32) -> Self {
        debug_assert!(offset.is_multiple_of(Self::ALIGN) && offset / Self::ALIGN < 1 << OFFSET_BITS);
        Self(
            u64::from(count) << (ID_BITS + OFFSET_BITS) | ((offset / Self::ALIGN) as u64) << ID_BITS | u64::from(chunk),
        )
    }

    pub fn chunk(self) -> Id {
        self.0 as u32 & ((1 << ID_BITS) - 1)
    }

    pub fn offset(self) -> usize {
        (self.0 >> ID_BITS & ((1 << OFFSET_BITS) - 1)) as usize * Self::ALIGN
    }

    pub fn count(self) -> u32 {
        (self.0 >> (ID_BITS + OFFSET_BITS)) as u32
    }

    /// The number of messages from `earlier` up to here.
    pub fn since(self, earlier: Self) -> u32 {
        self.count().wrapping_sub(earlier.count()) & Self::MAX_LEN
    }
}

/// Consumers take from the head, and producers add at the tail.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum End {
    Head,
    Tail,
}

#[repr(C)]
struct Turn {
    lock: Lock,
    /// Where the other end was last seen, never ahead of the truth. It spares a cache miss on most calls.
    other: AtomicU64,
}

#[repr(C)]
struct Side {
    turn: Line<Turn>,
    position: Line<AtomicU64>,
    moved: Line<Signal>,
}

/// The start of a queue's block. Each end has its own lock, and commits with the one store that moves it.
#[repr(C)]
pub(crate) struct QueueHeader {
    sides: [Side; 2],
    capacity: AtomicU64,
    /// A count of messages that the head has passed, lately enough to tell how often its own count has wrapped.
    passed: AtomicU64,
}

impl QueueHeader {
    /// Writes the header of an empty queue into block `id`, whose remainder is its first chunk.
    ///
    /// # Safety
    /// `address` must be that block's, and no other process may know of it yet.
    pub unsafe fn initialise(address: usize, id: Id, capacity: u32) {
        // SAFETY: the caller owns the block, and a zeroed header is valid.
        let header = unsafe {
            (address as *mut Self).write_bytes(0, 1);
            &*(address as *const Self)
        };
        let start = Position::new(id, size_of::<Self>(), 0);
        header.capacity.store(capacity.into(), Relaxed);
        for side in &header.sides {
            side.position.store(start.0, Relaxed);
            side.turn.other.store(start.0, Relaxed);
        }
    }

    pub fn capacity(&self) -> u32 {
        self.capacity.load(Relaxed) as u32
    }

    /// How many messages the head has passed, provided that [`Self::note_passed`] is called now and then.
    pub fn passed(&self) -> u64 {
        let noted = self.passed.load(Acquire);
        noted + u64::from(self.position(End::Head).count().wrapping_sub(noted as u32) & Position::MAX_LEN)
    }

    /// Only one process may call it.
    pub fn note_passed(&self) {
        self.passed.store(self.passed(), Release);
    }

    pub fn lock(&self, end: End) -> &Lock {
        &self.sides[end as usize].turn.lock
    }

    /// Notified whenever `end` passes a message.
    pub fn moved(&self, end: End) -> &Signal {
        &self.sides[end as usize].moved
    }

    pub fn position(&self, end: End) -> Position {
        // Acquire: pairs with `advance`, so the records before a tail are whole.
        Position(self.sides[end as usize].position.load(Acquire))
    }

    /// Moves `end`, whose lock the caller holds.
    pub fn advance(&self, end: End, to: Position) {
        kill_point("about to move an end");
        self.sides[end as usize].position.store(to.0, Release);
        kill_point("moved an end");
    }

    /// The number of messages at some moment during the call, or nearly.
    pub fn len(&self) -> u32 {
        let head = self.position(End::Head);
        self.position(End::Tail).since(head).min(self.capacity())
    }

    /// Whether `end`, whose lock the caller holds, has a message to take or room for one.
    pub fn can_advance(&self, end: End) -> bool {
        let (here, seen) = (self.position(end), &self.sides[end as usize].turn.other);
        let can = |other: Position| match end {
            End::Head => other.since(here) > 0,
            End::Tail => here.since(other) < self.capacity(),
        };
        can(Position(seen.load(Relaxed))) || {
            let other = self.position(if end == End::Head { End::Tail } else { End::Head });
            seen.store(other.0, Relaxed);
            can(other)
        }
    }

    /// Frees the locks of `dead`, and repeats the wake-ups that it may have owed.
    pub fn repair(&self, dead: MemberId) {
        for side in &self.sides {
            side.turn.lock.repair(dead);
            side.moved.repair();
        }
    }
}
