//! The control region's invariants, checked from scratch. For tests.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;

use super::heap::class_of;
use super::{Id, Kind, Lane, NONE, Space, Tx, UNIT};

impl Tx<'_> {
    pub fn audit(&self) {
        self.audit_segments();
        self.audit_free_lists();
        self.audit_references();
        assert_eq!(self.chained(self.unused.get()).collect::<BTreeSet<_>>(), self.of_kind(Kind::Unused));
    }

    fn of_kind(&self, kind: Kind) -> BTreeSet<Id> {
        self.used_descriptors().filter(|(_, descriptor)| descriptor.is(kind)).map(|(id, _)| id).collect()
    }

    fn chained(&self, first: Id) -> impl Iterator<Item = Id> {
        std::iter::successors(Some(first), |id| Some(self.descriptor(*id).next.get())).take_while(|id| *id != NONE)
    }

    /// Extents tile every segment, no two free ones touch, and the heaps' totals are their sums.
    fn audit_segments(&self) {
        let mut extents = BTreeMap::<u32, BTreeMap<u32, Id>>::new();
        for id in [Kind::Free, Kind::Block, Kind::Queue].into_iter().flat_map(|kind| self.of_kind(kind)) {
            let extent = self.descriptor(id);
            assert_eq!(extents.entry(extent.segment.get()).or_default().insert(extent.offset.get(), id), None);
        }
        let mut totals = vec![(0, 0); self.heaps.len()];
        for (index, segment) in (0..).zip(&self.segments).filter(|(_, segment)| segment.key.get() != 0) {
            let (mut end, mut last) = (0, NONE);
            let (used, capacity) = &mut totals[segment.space.get() as usize];
            for (offset, id) in extents.remove(&index).expect("a segment has extents") {
                let extent = self.descriptor(id);
                assert_eq!((offset, extent.before.get()), (end, last));
                assert!(last == NONE || self.descriptor(last).after.get() == id);
                assert!(!(extent.is(Kind::Free) && self.descriptor(last).is(Kind::Free)));
                *used += if extent.is(Kind::Free) { 0 } else { extent.bytes() as u64 };
                (end, last) = (end + extent.units.get(), id);
            }
            assert_eq!((end, self.descriptor(last).after.get()), (segment.units.get(), NONE));
            *capacity += segment.bytes() as u64;
        }
        assert!(extents.is_empty());
        assert_eq!(totals, self.heaps.iter().map(|heap| (heap.used.get(), heap.capacity.get())).collect::<Vec<_>>());
    }

    fn audit_free_lists(&self) {
        let mut listed = BTreeSet::new();
        for (space, heap) in (0..).map(Space).zip(&self.heaps) {
            let mut warm = 0;
            for (class, first) in heap.free.iter().enumerate() {
                assert_eq!(heap.occupied[class / 32].get() >> (class % 32) & 1 != 0, first.get() != NONE);
                self.chained(first.get()).fold(NONE, |previous, id| {
                    let extent = self.descriptor(id);
                    assert!(listed.insert(id) && extent.previous.get() == previous);
                    assert!(class_of(extent.units.get()) == class && self.segment_of(id).space() == space);
                    assert!(extent.hot.get() <= extent.warm.get() && extent.warm.get() <= extent.units.get());
                    warm += u64::from(extent.warm.get());
                    id
                });
            }
            assert_eq!(heap.warm.get(), warm * UNIT as u64);
        }
        assert_eq!(listed, self.of_kind(Kind::Free));
    }

    /// Every count is the number of holders and claims, and exactly what is in use has one.
    fn audit_references(&self) {
        let mut counts = BTreeMap::<Id, u32>::new();
        let seated = (0..).zip(&self.members).filter(|(member, seat)| *member == 0 || seat.token.load(Relaxed) != 0);
        let held: Vec<_> = seated.flat_map(|(member, _)| self.held_by(member)).collect();
        let holders = [Kind::Queue, Kind::Ticket, Kind::Slice].into_iter().flat_map(|kind| self.of_kind(kind));
        let claimed: Vec<_> =
            holders.flat_map(|id| self.claims(id, Lane::Cargo).chain(self.claims(id, Lane::Chunks))).collect();
        assert_eq!(claimed.len(), self.of_kind(Kind::Claim).len());
        held.into_iter().chain(claimed).for_each(|id| *counts.entry(id).or_default() += 1);
        for (id, descriptor) in self.used_descriptors() {
            let is_in_use =
                [Kind::Block, Kind::Queue, Kind::Ticket, Kind::Slice].into_iter().any(|kind| descriptor.is(kind));
            assert_eq!(descriptor.refs.get(), counts.get(&id).copied().unwrap_or(0), "the references of {id}");
            assert_eq!(descriptor.refs.get() > 0, is_in_use, "whether {id} is in use");
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::{Exhausted, Region, Sweep, Swept};
    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        /// Each step allocates, releases or sweeps, and may be abandoned before it commits.
        #[test]
        fn the_heap_stays_whole_and_empties(steps in prop::collection::vec((0..10u8, 0..14u32, any::<u32>(), 0..8u8), 1..150)) {
            let (control, _handle) = Region::create(1, u64::MAX).unwrap();
            let (member, mut held) = (control.take_seat(1, 1).unwrap(), Vec::new());
            let sweep = |mut sweep: Sweep| while sweep.step(control.begin(member).unwrap(), |_, _| ()) == Swept::Partly {};
            for (action, scale, random, fate) in steps {
                let (tx, mut after) = (control.begin(member).unwrap(), held.clone());
                if action < 5 {
                    let units = 1 + random % (1 << scale);
                    let extent = tx.find_extent(Space::HOST, units).or_else(|exhausted| {
                        assert_eq!(exhausted, Exhausted::Extents);
                        tx.add_segment(Space::HOST, tx.serial(), units.max(4096))
                    });
                    after.push(tx.cut(extent.unwrap(), units).unwrap().id);
                    tx.hold(member, after[after.len() - 1]);
                } else if !after.is_empty() {
                    assert!(tx.release(member, after.swap_remove(random as usize % held.len())));
                }
                if fate == 0 { drop(tx) } else { (held, ()) = (after, tx.commit()) }
                if action == 9 {
                    sweep(Sweep::of_idle_memory());
                }
                control.begin(member).unwrap().audit();
            }
            let tx = control.begin(member).unwrap();
            assert!(held.into_iter().all(|id| tx.release(member, id)));
            tx.commit();
            sweep(Sweep::of_everything());
            assert_eq!(control.heap(Space::HOST).capacity.get(), 0);
        }
    }
}
