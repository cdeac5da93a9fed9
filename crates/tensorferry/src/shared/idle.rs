//! Giving idle memory back.
//!
//! A sweep visits every free extent. What has not been used since the sweep before loses its
//! pages, and a segment that is wholly free and idle is retired. Pages are discarded under the
//! lock, a piece at a time, so that nobody can allocate or pin them meanwhile.

use std::ops::Range;

use super::{Id, Kind, Space, Tx, UNIT};
use crate::os;

/// Memory goes back after one to two of these without use.
pub(crate) const SWEEP_PERIOD: std::time::Duration = std::time::Duration::from_secs(3);
/// About a millisecond of the kernel's time.
const PIECE: u32 = (8 << 20) / UNIT as u32;
const DESCRIPTORS_PER_STEP: u32 = 1024;

/// The progress of one pass over the descriptors.
pub(crate) struct Sweep {
    next: Id,
    /// Whether memory in recent use goes too.
    everything: bool,
}

#[derive(PartialEq, Eq)]
pub(crate) enum Swept {
    Partly,
    Wholly,
}

impl Sweep {
    pub fn of_idle_memory() -> Self {
        Self { next: 1, everything: false }
    }

    pub fn of_everything() -> Self {
        Self { next: 1, everything: true }
    }

    /// Does one short step. `discard` frees a range of whole pages of a host segment.
    pub fn step(&mut self, tx: Tx<'_>, discard: impl Fn(u32, Range<usize>)) -> Swept {
        let mut id = self.next;
        let end = (id + DESCRIPTORS_PER_STEP).min(tx.last_id.get() + 1);
        while id < end && (!tx.descriptor(id).is(Kind::Free) || self.visit(&tx, id, &discard)) {
            id += 1;
        }
        self.next = id;
        let swept = if id > tx.last_id.get() { Swept::Wholly } else { Swept::Partly };
        tx.commit();
        swept
    }

    /// Says whether the extent is finished with.
    fn visit(&self, tx: &Tx<'_>, id: Id, discard: impl Fn(u32, Range<usize>)) -> bool {
        let (extent, segment) = (tx.descriptor(id), tx.segment_of(id));
        let (warm, keep) = (extent.warm.get(), if self.everything { 0 } else { extent.hot.get() });
        if warm > keep && segment.space().is_host() && segment.pinned.get() == 0 {
            let from = keep.max(warm.saturating_sub(PIECE));
            let byte = |units: u32| (extent.offset.get() + units) as usize * UNIT;
            let page = os::page_size();
            let pages = byte(from).next_multiple_of(page)
                ..byte(warm).next_multiple_of(page).min(byte(extent.units.get()) / page * page);
            tx.set_warm(id, from);
            tx.set(&extent.hot, extent.hot.get().min(from));
            if !pages.is_empty() {
                discard(extent.segment.get(), pages);
                return false;
            }
        }
        tx.set(&extent.hot, 0);
        let lasts = [Space::QUEUE, Space::FENCE].contains(&segment.space());
        if keep == 0 && !lasts && extent.units.get() == segment.units.get() {
            tx.retire_segment(id);
        }
        true
    }
}
