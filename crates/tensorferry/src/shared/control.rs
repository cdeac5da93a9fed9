//! The layout of a group's control region. It is sparse: only what is touched takes memory.
//!
//! Windows wants to be told first, so whoever extends the descriptors or takes a seat commits their pages.

use std::ops::Deref;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::Lock;
use super::journal::Journal;
use crate::error::During;
use crate::{Error, Result, os};

/// Changes with any layout in this module, the keeper's protocol or a message's encoding.
pub(crate) const VERSION: u32 = 1;
/// Blocks are sized and aligned in these many bytes: what CUDA kernels expect of an allocation.
pub(crate) const UNIT: usize = 256;
pub(crate) const MAX_SEGMENTS: usize = 4096;
pub(super) const MAX_DESCRIPTORS: usize = 1 << 21;
pub(super) const MAX_MEMBERS: usize = 2048;
pub(super) const CLASSES: usize = 256;
/// Descriptors are committed this many at a time.
const STEP: usize = 1024;
const MAX_GPUS: usize = 60;
const HOST_SPACES: usize = 4;

/// An index into [`Control::descriptors`].
pub(crate) type Id = u32;
/// The id that no descriptor has.
pub(crate) const NONE: Id = 0;
/// An index into [`Control::members`].
pub(crate) type MemberId = u32;

/// A value that only a [`Tx`](super::Tx) changes.
#[repr(transparent)]
pub(crate) struct Word(pub(super) AtomicU32);

impl Word {
    /// Reliable under the lock, or when something that the caller holds keeps it from changing.
    pub fn get(&self) -> u32 {
        self.0.load(Relaxed)
    }
}

/// A 64-bit counter in two words. Reliable under the lock only.
#[repr(C)]
pub(crate) struct Wide(pub(super) [Word; 2]);

impl Wide {
    pub fn get(&self) -> u64 {
        u64::from(self.0[0].get()) | u64::from(self.0[1].get()) << 32
    }
}

/// A kind of memory, with its own segments and free lists.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) struct Space(pub u32);

impl Space {
    /// Host tensors and large messages.
    pub const HOST: Self = Self(0);
    /// Queue headers and chunks. Its segments last as long as the group.
    pub const QUEUE: Self = Self(1);
    /// Words that a GPU writes. Its segments last as long as the group.
    pub const FENCE: Self = Self(2);
    /// Handles that travel with messages: each is a one-block segment that nobody maps.
    pub const HANDLE: Self = Self(3);

    pub fn is_gpu(self) -> bool {
        self.0 as usize >= HOST_SPACES
    }

    /// Whether its segments are host memory.
    pub fn is_host(self) -> bool {
        !self.is_gpu() && self != Self::HANDLE
    }

    pub(super) fn gpus() -> impl Iterator<Item = Self> {
        (HOST_SPACES..HOST_SPACES + MAX_GPUS).map(|index| Self(index as u32))
    }
}

/// What a descriptor stands for.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
#[repr(u32)]
pub(crate) enum Kind {
    Unused,
    /// A free extent of a segment.
    Free,
    /// An allocated extent.
    Block,
    /// A block that starts with a [`QueueHeader`](super::QueueHeader).
    Queue,
    /// A part of a block, with references of its own and a claim on that block.
    Slice,
    /// One reference that a queue or a ticket has to a block.
    Claim,
    /// A reference kept for a process that has not opened it yet.
    Ticket,
}

/// One of the two first-in, first-out lists of claims that a queue or a ticket has.
#[derive(Clone, Copy)]
pub(crate) enum Lane {
    Cargo,
    Chunks,
}

#[repr(C)]
pub(super) struct Fifo {
    pub first: Word,
    pub last: Word,
}

#[repr(C, align(64))]
pub(crate) struct Descriptor {
    pub(super) kind: Word,
    pub segment: Word,
    /// In units, as are `units`, `warm` and `hot`.
    pub offset: Word,
    pub units: Word,
    /// The members that hold it plus the claims on it.
    pub(super) refs: Word,
    /// Its neighbours in the segment. Two free extents are never neighbours.
    pub(super) before: Word,
    pub(super) after: Word,
    /// Its neighbours in a free list; `next` also chains claims and unused descriptors.
    pub(super) previous: Word,
    pub(super) next: Word,
    /// Of a free extent, the leading part that may be resident.
    pub(super) warm: Word,
    /// Of a free extent, the leading part used since the last sweep. At most `warm`.
    pub(super) hot: Word,
    /// A claim's block, or a ticket's serial.
    pub target: Word,
    pub(super) lanes: [Fifo; 2],
}

impl Descriptor {
    pub fn is(&self, kind: Kind) -> bool {
        self.kind.get() == kind as u32
    }

    pub fn bytes(&self) -> usize {
        self.units.get() as usize * UNIT
    }
}

#[repr(C)]
pub(crate) struct Segment {
    /// The serial under which the keeper has its handle; zero for an unused entry.
    pub key: Word,
    pub space: Word,
    pub units: Word,
    /// Set for good once any member pins it. Its pages are then never discarded.
    pub(super) pinned: Word,
    /// For a handle that is a bearer's, the name of its group; otherwise zero.
    pub(super) bears_for: [Word; 4],
}

impl Segment {
    pub fn bears_for(&self) -> Option<u128> {
        Some(bytemuck::cast(self.bears_for.each_ref().map(Word::get))).filter(|name| *name != 0)
    }

    pub fn space(&self) -> Space {
        Space(self.space.get())
    }

    pub fn bytes(&self) -> usize {
        self.units.get() as usize * UNIT
    }
}

#[repr(C)]
pub(crate) struct Heap {
    /// Bytes in blocks.
    pub used: Wide,
    /// Bytes in the warm parts of free extents.
    pub warm: Wide,
    /// Bytes in segments.
    pub capacity: Wide,
    /// The GPU, for a GPU's space; zero while the space is unassigned.
    pub(super) uuid: [Word; 4],
    /// One bit for each non-empty list of `free`.
    pub(super) occupied: [Word; CLASSES / 32],
    /// Free extents by size class, the most recently freed first.
    pub(super) free: [Word; CLASSES],
}

impl Heap {
    pub fn uuid(&self) -> [u8; 16] {
        bytemuck::cast(self.uuid.each_ref().map(Word::get))
    }
}

#[repr(C)]
pub(crate) struct Seat {
    /// The serial of the connection that keeps this seat; zero when vacant.
    pub token: AtomicU32,
    /// For reports only; zero for a bearer of tickets.
    pub pid: AtomicU32,
    /// Set for good once its row of holds is committed.
    pub(super) has_row: AtomicU32,
}

/// Gives a value a cache line pair to itself.
#[repr(C, align(128))]
pub(crate) struct Line<T>(T);

impl<T> Deref for Line<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

#[repr(C)]
pub(crate) struct Control {
    name: [AtomicU64; 2],
    budget: AtomicU64,
    /// Changes whenever a segment is retired, which tells members to unmap it.
    pub retirements: Word,
    /// How many descriptors are committed, each with its share of the journal.
    pub(super) committed: AtomicU32,
    serial: Line<AtomicU32>,
    pub lock: Line<Lock>,
    /// The highest id ever used.
    pub(super) last_id: Word,
    pub(super) unused: Word,
    pub(super) heaps: [Heap; HOST_SPACES + MAX_GPUS],
    pub segments: [Segment; MAX_SEGMENTS],
    pub members: [Seat; MAX_MEMBERS],
    pub(super) journal: Journal,
    pub(super) descriptors: [Descriptor; MAX_DESCRIPTORS],
    /// For each member, one bit for each descriptor that it holds.
    pub(super) holds: [[Word; MAX_DESCRIPTORS / 32]; MAX_MEMBERS],
}

impl Control {
    /// The seat that owns the keeper's transactions, and the tickets that nobody bears.
    pub const KEEPER: MemberId = 0;

    /// The random number that names the group.
    pub fn name(&self) -> u128 {
        u128::from(self.name[0].load(Relaxed)) | u128::from(self.name[1].load(Relaxed)) << 64
    }

    /// The most bytes of host memory that may be in use.
    pub fn budget(&self) -> u64 {
        self.budget.load(Relaxed)
    }

    /// A non-zero number that the group has not used lately.
    pub fn serial(&self) -> u32 {
        std::iter::repeat_with(|| self.serial.fetch_add(1, Relaxed)).find(|serial| *serial != 0).unwrap_or(1)
    }

    pub fn descriptor(&self, id: Id) -> &Descriptor {
        debug_assert!(id < self.committed.load(Relaxed));
        &self.descriptors[id as usize]
    }

    /// Whether `id`, which came from outside, may be passed to [`Self::descriptor`].
    pub fn is_id(&self, id: Id) -> bool {
        id != NONE && id <= self.last_id.get().min(MAX_DESCRIPTORS as u32 - 1)
    }

    pub fn segment_of(&self, id: Id) -> &Segment {
        &self.segments[self.descriptor(id).segment.get() as usize]
    }

    pub fn heap(&self, space: Space) -> &Heap {
        &self.heaps[space.0 as usize]
    }

    /// Takes a vacant seat for the connection that announced `token` to the keeper.
    pub fn take_seat(&self, token: u32, pid: u32) -> Result<MemberId> {
        for (member, seat) in (0..).zip(&self.members).skip(1).filter(|(_, seat)| seat.token.load(Relaxed) == 0) {
            // First, because the keeper reads the row of any seat that was taken.
            self.commit_row(member).during("join the group")?;
            // Acquire: pairs with `vacate`, so the seat's holds are seen to be clear.
            if seat.token.compare_exchange(0, token, AcqRel, Relaxed).is_ok() {
                seat.pid.store(pid, Relaxed);
                return Ok(member);
            }
        }
        Err(Error::Invalid(format!("a group can have at most {} processes", MAX_MEMBERS - 1)))
    }

    fn commit_row(&self, member: MemberId) -> std::io::Result<()> {
        commit(&self.holds[member as usize]).map(|()| self.members[member as usize].has_row.store(1, Release))
    }

    /// Whether `member`, which came from outside, may be asked what it holds.
    pub fn is_member(&self, member: MemberId) -> bool {
        self.members.get(member as usize).is_some_and(|seat| seat.has_row.load(Acquire) != 0)
    }

    /// Makes descriptor `id` usable, which is at most one past those that are. The caller holds the lock.
    pub(super) fn commit_descriptor(&self, id: Id) -> std::io::Result<()> {
        let committed = self.committed.load(Relaxed) as usize;
        if id as usize == committed {
            commit(&self.descriptors[committed..committed + STEP])?;
            commit(self.journal.room_for(committed + STEP))?;
            self.committed.store((committed + STEP) as u32, Release);
        }
        Ok(())
    }

    pub fn seat_of(&self, token: u32) -> Option<MemberId> {
        self.members
            .iter()
            .position(|seat| token != 0 && seat.token.load(Acquire) == token)
            .map(|member| member as MemberId)
    }

    /// The token of whoever has `seat`; zero if nobody does.
    pub fn token_of(&self, seat: MemberId) -> u32 {
        self.members.get(seat as usize).map_or(0, |seat| seat.token.load(Acquire))
    }

    /// The seat and pid of every member that is a process.
    pub fn processes(&self) -> impl Iterator<Item = (MemberId, u32)> {
        let seats = (0..).zip(&self.members).filter(|(_, seat)| seat.token.load(Acquire) != 0);
        seats.map(|(member, seat)| (member, seat.pid.load(Relaxed))).filter(|(_, pid)| *pid != 0)
    }

    pub fn vacate(&self, member: MemberId) {
        self.members[member as usize].token.store(0, Release);
    }
}

fn commit<T>(part: &[T]) -> std::io::Result<()> {
    os::Mapping::commit(part.as_ptr() as usize, size_of_val(part))
}

/// A control region mapped into this process.
pub(crate) struct Region(os::Mapping);

impl Region {
    pub fn create(name: u128, budget: u64) -> Result<(Self, os::Handle)> {
        let handle = os::reserve_memory(size_of::<Control>()).during("create shared memory")?;
        let region = Self::open(&handle)?;
        os::Mapping::commit(region.0.base(), region.journal.room_for(0).as_ptr() as usize - region.0.base())
            .and_then(|()| region.commit_descriptor(NONE))
            .and_then(|()| region.commit_row(Control::KEEPER))
            .during("create shared memory")?;
        region.name[0].store(name as u64, Relaxed);
        region.name[1].store((name >> 64) as u64, Relaxed);
        region.budget.store(budget, Relaxed);
        Ok((region, handle))
    }

    pub fn open(handle: &os::Handle) -> Result<Self> {
        os::Mapping::new(handle, size_of::<Control>()).map(Self).during("map the group's control region")
    }
}

impl Deref for Region {
    type Target = Control;

    fn deref(&self) -> &Control {
        // SAFETY: the mapping is page-aligned and of this size, and `Control` is made of atomics alone.
        unsafe { &*(self.0.base() as *const Control) }
    }
}
