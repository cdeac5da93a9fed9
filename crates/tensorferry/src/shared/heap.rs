//! The allocator, for every kind of memory: segregated free lists with immediate coalescing.
//!
//! Descriptors live in the control region and not beside the memory, which may be on a GPU.
//! Lists are last-in, first-out and extents are split from the front, so warm pages go out first.

use super::control::{CLASSES, Descriptor, MAX_DESCRIPTORS, Word};
use super::{Control, Id, Kind, NONE, Space, Tx, UNIT};
use crate::os;

/// A limit that a change ran into.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Exhausted {
    /// No free extent is large enough: the space needs another segment.
    Extents,
    Budget,
    /// The system will promise no more memory.
    Commit,
    /// The named table of the control region is full.
    Table(&'static str),
}

/// A newly allocated block, which nobody holds yet.
pub(crate) struct Fresh {
    pub id: Id,
    /// How many of its leading bytes may be resident already.
    pub warm: usize,
}

/// Eight classes to each power of two.
pub(super) fn class_of(units: u32) -> usize {
    let shift = units.ilog2().saturating_sub(3);
    (shift * 8 + (units >> shift)) as usize
}

impl Control {
    /// The bytes that count against the budget.
    pub fn charged(&self) -> u64 {
        self.heap(Space::HOST).used.get() + self.heap(Space::QUEUE).used.get()
    }

    /// The bytes of host memory that may be resident or, where that counts, are committed.
    pub fn resident(&self) -> u64 {
        let heaps = [Space::HOST, Space::QUEUE, Space::FENCE].map(|space| self.heap(space));
        heaps
            .iter()
            .map(|heap| if os::COMMITS_UP_FRONT { heap.capacity.get() } else { heap.used.get() + heap.warm.get() })
            .sum()
    }

    /// The spaces that belong to a GPU so far.
    pub fn gpu_spaces(&self) -> impl Iterator<Item = Space> {
        Space::gpus().take_while(|space| self.heap(*space).uuid() != [0; 16])
    }
}

impl Tx<'_> {
    /// The space of the GPU `uuid`, assigned now if need be.
    pub fn gpu_space(&self, uuid: [u8; 16]) -> Result<Space, Exhausted> {
        let space = Space::gpus()
            .find(|space| [uuid, [0; 16]].contains(&self.heap(*space).uuid()))
            .ok_or(Exhausted::Table("GPUs"))?;
        self.set_all(&self.heap(space).uuid, bytemuck::cast(uuid));
        Ok(space)
    }

    /// Adds the segment that the keeper has under `key`, as one free extent.
    pub fn add_segment(&self, space: Space, key: u32, units: u32) -> Result<Id, Exhausted> {
        let index =
            self.segments.iter().position(|segment| segment.key.get() == 0).ok_or(Exhausted::Table("segments"))?;
        let segment = &self.segments[index];
        for (word, value) in
            [(&segment.space, space.0), (&segment.units, units), (&segment.pinned, 0), (&segment.key, key)]
        {
            self.set(word, value);
        }
        self.add(&self.heap(space).capacity, segment.bytes() as i64);
        let id = self.new_extent(index as u32, 0, units, NONE, NONE)?;
        self.list(id, 0, 0);
        Ok(id)
    }

    /// Adds the handle that the keeper has under `key`, which may be that of a bearer in another group.
    pub fn add_handle(&self, key: u32, bears_for: Option<u128>) -> Result<Id, Exhausted> {
        let id = self.add_segment(Space::HANDLE, key, 1)?;
        self.set_all(&self.segment_of(id).bears_for, bytemuck::cast(bears_for.unwrap_or(0)));
        Ok(id)
    }

    fn set_all(&self, words: &[Word; 4], values: [u32; 4]) {
        words.iter().zip(values).for_each(|(word, value)| self.set(word, value));
    }

    /// Removes the segment that the free extent `id` fills.
    pub(super) fn retire_segment(&self, id: Id) {
        let segment = self.segment_of(id);
        self.unlist(id);
        self.recycle(id);
        self.add(&self.heap(segment.space()).capacity, -(segment.bytes() as i64));
        self.set(&segment.key, 0);
        if segment.space() != Space::HANDLE {
            self.set(&self.retirements, self.retirements.get().wrapping_add(1));
        }
    }

    /// The free extent that `units` should be cut from.
    pub fn find_extent(&self, space: Space, units: u32) -> Result<Id, Exhausted> {
        if [Space::HOST, Space::QUEUE].contains(&space)
            && self.charged() + u64::from(units) * UNIT as u64 > self.budget()
        {
            return Err(Exhausted::Budget);
        }
        let (heap, class) = (self.heap(space), class_of(units));
        // The request's own class also has extents that are too small, so only its newest few are tried.
        let own = std::iter::successors(Some(heap.free[class].get()), |id| Some(self.descriptor(*id).next.get()));
        let fitting = own.take(8).take_while(|id| *id != NONE).find(|id| self.descriptor(*id).units.get() >= units);
        let larger = || {
            (class / 32..CLASSES / 32).find_map(|index| {
                let above = if index == class / 32 { !1 << (class % 32) } else { !0 };
                let bits = heap.occupied[index].get() & above;
                (bits != 0).then(|| heap.free[index * 32 + bits.trailing_zeros() as usize].get())
            })
        };
        fitting.or_else(larger).ok_or(Exhausted::Extents)
    }

    /// Turns the first `units` of the free extent `id` into a block.
    pub fn cut(&self, id: Id, units: u32) -> Result<Fresh, Exhausted> {
        let extent = self.descriptor(id);
        let (warm, hot, rest) = (extent.warm.get(), extent.hot.get(), extent.units.get() - units);
        self.unlist(id);
        if rest > 0 {
            let tail =
                self.new_extent(extent.segment.get(), extent.offset.get() + units, rest, id, extent.after.get())?;
            self.set(&extent.units, units);
            self.list(tail, warm.saturating_sub(units), hot.saturating_sub(units));
        }
        self.set(&extent.kind, Kind::Block as u32);
        self.add(&self.heap(self.segment_of(id).space()).used, extent.bytes() as i64);
        Ok(Fresh { id, warm: warm.min(units) as usize * UNIT })
    }

    /// Frees a block that has no references left.
    pub(super) fn free(&self, mut id: Id) {
        let (block, space) = (self.descriptor(id), self.segment_of(id).space());
        self.add(&self.heap(space).used, -(block.bytes() as i64));
        let (mut warm, mut hot) = (block.units.get(), block.units.get());
        let is_free = |id: &Id| *id != NONE && self.descriptor(*id).is(Kind::Free);
        if let Some(after) = Some(block.after.get()).filter(is_free) {
            warm += self.descriptor(after).warm.get();
            hot += self.descriptor(after).hot.get();
            self.unlist(after);
            self.absorb(id, after);
        }
        if let Some(before) = Some(block.before.get()).filter(is_free) {
            warm += self.descriptor(before).units.get();
            hot += self.descriptor(before).units.get();
            self.unlist(before);
            self.absorb(before, id);
            id = before;
        }
        self.list(id, warm, hot);
        if space == Space::HANDLE {
            self.retire_segment(id);
        }
    }

    pub(super) fn new_descriptor(&self, kind: Kind) -> Result<Id, Exhausted> {
        let mut id = self.unused.get();
        if id == NONE {
            id = self.last_id.get() + 1;
            if id as usize == MAX_DESCRIPTORS {
                return Err(Exhausted::Table("blocks"));
            }
            self.commit_descriptor(id).map_err(|_| Exhausted::Commit)?;
            self.set(&self.last_id, id);
        } else {
            self.set(&self.unused, self.descriptor(id).next.get());
        }
        self.set(&self.descriptor(id).kind, kind as u32);
        Ok(id)
    }

    /// Puts away a descriptor with no references and empty lanes, which is how the next user expects it.
    pub(super) fn recycle(&self, id: Id) {
        self.set(&self.descriptor(id).kind, Kind::Unused as u32);
        self.set(&self.descriptor(id).next, self.unused.get());
        self.set(&self.unused, id);
    }

    fn new_extent(&self, segment: u32, offset: u32, units: u32, before: Id, after: Id) -> Result<Id, Exhausted> {
        let id = self.new_descriptor(Kind::Free)?;
        let extent = self.descriptor(id);
        self.set(&extent.segment, segment);
        self.set(&extent.offset, offset);
        self.set(&extent.units, units);
        self.join(before, id);
        self.join(id, after);
        Ok(id)
    }

    fn absorb(&self, left: Id, right: Id) {
        let Descriptor { units, after, .. } = self.descriptor(right);
        self.set(&self.descriptor(left).units, self.descriptor(left).units.get() + units.get());
        self.join(left, after.get());
        self.recycle(right);
    }

    fn join(&self, left: Id, right: Id) {
        if left != NONE {
            self.set(&self.descriptor(left).after, right);
        }
        if right != NONE {
            self.set(&self.descriptor(right).before, left);
        }
    }

    fn list(&self, id: Id, warm: u32, hot: u32) {
        let extent = self.descriptor(id);
        let first = self.heap(self.segment_of(id).space()).free[class_of(extent.units.get())].get();
        self.set(&extent.kind, Kind::Free as u32);
        self.set(&extent.warm, warm);
        self.count_warm(id, 1);
        self.set(&extent.hot, hot);
        self.chain(id, id, first);
        self.chain(id, NONE, id);
    }

    fn unlist(&self, id: Id) {
        let extent = self.descriptor(id);
        self.count_warm(id, -1);
        self.chain(id, extent.previous.get(), extent.next.get());
    }

    fn count_warm(&self, id: Id, sign: i64) {
        let bytes = i64::from(self.descriptor(id).warm.get()) * UNIT as i64;
        self.add(&self.heap(self.segment_of(id).space()).warm, sign * bytes);
    }

    /// Changes how much of a listed extent may be resident.
    pub(super) fn set_warm(&self, id: Id, warm: u32) {
        self.count_warm(id, -1);
        self.set(&self.descriptor(id).warm, warm);
        self.count_warm(id, 1);
    }

    /// Records that the segment of block `id` is about to be pinned, which makes all of it resident for good.
    pub fn pin_segment(&self, id: Id) {
        self.set(&self.segment_of(id).pinned, 1);
        let outwards = |step: fn(&Descriptor) -> &Word| {
            std::iter::successors(Some(id), move |id| Some(step(self.descriptor(*id)).get()).filter(|id| *id != NONE))
        };
        for id in outwards(|extent| &extent.before).chain(outwards(|extent| &extent.after)) {
            if self.descriptor(id).is(Kind::Free) {
                self.set_warm(id, self.descriptor(id).units.get());
            }
        }
    }

    /// Makes `next` follow `previous` in the free list that the extent `member` belongs in.
    fn chain(&self, member: Id, previous: Id, next: Id) {
        if next != NONE {
            self.set(&self.descriptor(next).previous, previous);
        }
        if previous != NONE {
            return self.set(&self.descriptor(previous).next, next);
        }
        let (heap, class) = (self.heap(self.segment_of(member).space()), class_of(self.descriptor(member).units.get()));
        let (bits, bit) = (&heap.occupied[class / 32], 1 << (class % 32));
        self.set(&heap.free[class], next);
        self.set(bits, if next == NONE { bits.get() & !bit } else { bits.get() | bit });
    }
}
