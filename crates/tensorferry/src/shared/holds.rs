//! References to blocks, each recorded under its holder.
//!
//! A member's reference is a bit in its own bitmap, so a dead member's can all be found. A queue's
//! or a ticket's is a claim in one of its lanes. A block is freed with its last reference.

use super::control::{Descriptor, Word};
use super::{Control, Exhausted, Id, Kind, Lane, MemberId, NONE, Tx};

/// How many claims one transaction releases, which keeps it short however long a queue is.
const CLAIMS_PER_STEP: usize = 256;

impl Control {
    fn bit(&self, member: MemberId, id: Id) -> (&Word, u32) {
        debug_assert!(self.is_member(member));
        (&self.holds[member as usize][id as usize / 32], 1 << (id % 32))
    }

    pub fn holds(&self, member: MemberId, id: Id) -> bool {
        let (word, bit) = self.bit(member, id);
        word.get() & bit != 0
    }

    pub fn references(&self, id: Id) -> u32 {
        self.descriptor(id).refs.get()
    }

    /// Everything that `member` holds.
    pub fn held_by(&self, member: MemberId) -> impl Iterator<Item = Id> {
        debug_assert!(self.is_member(member));
        let words = self.holds[member as usize].iter().take(self.last_id.get() as usize / 32 + 1);
        words
            .zip((0..).step_by(32))
            .map(|(word, base)| (word.get(), base))
            .filter(|(bits, _)| *bits != 0)
            .flat_map(|(bits, base)| (0..32).filter(move |bit| bits >> bit & 1 != 0).map(move |bit| base + bit))
    }

    /// The blocks that `holder` claims, oldest first. Without the lock the list may be wrong, but it ends, and has only ids.
    pub fn claims(&self, holder: Id, lane: Lane) -> impl Iterator<Item = Id> {
        let first = Some(self.descriptor(holder).lanes[lane as usize].first.get()).filter(|claim| self.is_id(*claim));
        let next = |claim: &Id| Some(self.descriptor(*claim).next.get()).filter(|claim| self.is_id(*claim));
        let claims = std::iter::successors(first, next).take(self.last_id.get() as usize);
        claims.map(|claim| self.descriptor(claim).target.get()).take_while(|block| self.is_id(*block))
    }

    /// Every descriptor that was ever used.
    pub fn used_descriptors(&self) -> impl Iterator<Item = (Id, &Descriptor)> {
        (0..).zip(&self.descriptors).skip(1).take(self.last_id.get() as usize)
    }
}

impl Tx<'_> {
    /// Records that `member` holds `id`. Holding it again changes nothing.
    pub fn hold(&self, member: MemberId, id: Id) {
        if !self.holds(member, id) {
            let (word, bit) = self.bit(member, id);
            self.set(word, word.get() | bit);
            self.change_refs(id, 1);
        }
    }

    /// Ends the hold of `member` on `id`, and says whether that is done.
    ///
    /// The last holder of a queue or a ticket first releases its claims, some in each call, and
    /// stays the holder until they are gone. If it is killed meanwhile, the keeper carries on.
    #[must_use]
    pub fn release(&self, member: MemberId, id: Id) -> bool {
        if !self.holds(member, id) {
            return true;
        }
        if self.descriptor(id).refs.get() == 1 && !self.release_claims(id) {
            return false;
        }
        let (word, bit) = self.bit(member, id);
        self.set(word, word.get() & !bit);
        self.unreference(id);
        true
    }

    /// Marks a block as holding a queue's header, once that is written.
    pub fn make_queue(&self, id: Id) {
        self.set(&self.descriptor(id).kind, Kind::Queue as u32);
    }

    /// Gives `holder`, a queue or a ticket, a reference to `block`.
    pub fn push_claim(&self, holder: Id, lane: Lane, block: Id) -> Result<(), Exhausted> {
        let claim = self.new_descriptor(Kind::Claim)?;
        self.set(&self.descriptor(claim).target, block);
        self.set(&self.descriptor(claim).next, NONE);
        self.change_refs(block, 1);
        self.append(holder, lane, claim, claim);
        Ok(())
    }

    /// Turns the oldest claim of `holder` into a hold of `member`.
    pub fn take_claim(&self, holder: Id, member: MemberId) {
        if let Some(block) = self.pop_claim(holder, Lane::Cargo) {
            self.hold(member, block);
            self.unreference(block);
        }
    }

    /// Lets go of the oldest chunk of `queue`.
    pub fn drop_chunk(&self, queue: Id) {
        if let Some(chunk) = self.pop_claim(queue, Lane::Chunks) {
            self.unreference(chunk);
        }
    }

    /// Makes a ticket for `block`, held by `bearer`.
    pub fn issue_ticket(&self, bearer: MemberId, block: Id, serial: u32) -> Result<Id, Exhausted> {
        let ticket = self.new_descriptor(Kind::Ticket)?;
        self.set(&self.descriptor(ticket).target, serial);
        self.hold(bearer, ticket);
        self.push_claim(ticket, Lane::Cargo, block)?;
        Ok(ticket)
    }

    /// Makes a slice of the `units` of `block`, held by `member`.
    pub fn slice(&self, member: MemberId, block: Id, units: std::ops::Range<u32>) -> Result<Id, Exhausted> {
        let id = self.new_descriptor(Kind::Slice)?;
        let (slice, whole) = (self.descriptor(id), self.descriptor(block));
        self.set(&slice.segment, whole.segment.get());
        self.set(&slice.offset, whole.offset.get() + units.start);
        self.set(&slice.units, units.len() as u32);
        self.hold(member, id);
        self.push_claim(id, Lane::Cargo, block)?;
        Ok(id)
    }

    fn pop_claim(&self, holder: Id, lane: Lane) -> Option<Id> {
        let fifo = &self.descriptor(holder).lanes[lane as usize];
        let claim = Some(fifo.first.get()).filter(|claim| *claim != NONE)?;
        let (block, next) = (self.descriptor(claim).target.get(), self.descriptor(claim).next.get());
        self.set(&fifo.first, next);
        self.recycle(claim);
        Some(block)
    }

    fn append(&self, holder: Id, lane: Lane, first: Id, last: Id) {
        let fifo = &self.descriptor(holder).lanes[lane as usize];
        self.set(if fifo.first.get() == NONE { &fifo.first } else { &self.descriptor(fifo.last.get()).next }, first);
        self.set(&fifo.last, last);
    }

    fn release_claims(&self, holder: Id) -> bool {
        for _ in 0..CLAIMS_PER_STEP {
            let Some(block) = self.pop_claim(holder, Lane::Cargo).or_else(|| self.pop_claim(holder, Lane::Chunks))
            else {
                return true;
            };
            // A queue that travelled in this one, and dies with it, leaves its claims to be released here.
            if self.descriptor(block).refs.get() == 1 {
                for fifo in self.descriptor(block).lanes.iter().filter(|fifo| fifo.first.get() != NONE) {
                    self.append(holder, Lane::Cargo, fifo.first.get(), fifo.last.get());
                    self.set(&fifo.first, NONE);
                }
            }
            self.unreference(block);
        }
        false
    }

    fn unreference(&self, id: Id) {
        match self.change_refs(id, -1) {
            0 if self.descriptor(id).is(Kind::Ticket) || self.descriptor(id).is(Kind::Slice) => self.recycle(id),
            0 => self.free(id),
            _ => {}
        }
    }

    fn change_refs(&self, id: Id, change: i32) -> u32 {
        let refs = &self.descriptor(id).refs;
        self.set(refs, refs.get().checked_add_signed(change).expect("references are counted"));
        refs.get()
    }
}
