//! The release fence.
//!
//! No library's allocator tracks our memory, so a dropped GPU block or pinned block may still be
//! read by queued work on any stream. It is parked until an event that covers every stream has
//! passed. Recording that event breaks a graph capture, so it is done only in a user's call to
//! us, and only while nobody captures. It is polled and never waited for: it covers kernels that
//! may be waiting for this very thread.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::Hold;
use crate::cuda::{self, Gpu};
use crate::os::Guarded;
use crate::testing::{Mechanism, without};
use crate::{Wait, wait};

/// A mark costs as much as a small message, so small batches get one this often at most.
const MARK_PERIOD: Duration = Duration::from_millis(1);
/// This many bytes are marked at once, even on a driver that can only do so by synchronising.
const LARGE_BATCH: usize = 64 << 20;

#[derive(Default)]
struct Batch {
    holds: Vec<Hold>,
    bytes: usize,
}

struct Parking {
    /// Dropped since the last mark.
    fresh: Batch,
    /// Dropped before it, and free once all of `pending` have passed it.
    marked: Batch,
    pending: Vec<&'static Gpu>,
    marked_at: Option<Instant>,
}

const EMPTY: Batch = Batch { holds: Vec::new(), bytes: 0 };
static PARKING: Guarded<Parking> = Guarded::new(Parking::new());
static BYTES: AtomicUsize = AtomicUsize::new(0);

pub(super) fn park(hold: Hold, bytes: usize) {
    if Gpu::in_use() && !without(Mechanism::ReleaseFence) {
        PARKING.with(|parking| {
            parking.fresh.holds.push(hold);
            parking.fresh.bytes += bytes;
            BYTES.fetch_add(bytes, Relaxed);
        });
    }
}

pub(super) fn bytes() -> usize {
    BYTES.load(Relaxed)
}

/// Releases the blocks whose mark has passed, and marks the rest.
#[inline]
pub(super) fn drain(wait: &Wait<'_>, urgent: bool) {
    if bytes() != 0 {
        wait.detached(|| advance(urgent));
    }
}

/// Drains for up to `limit`, or until nothing is parked.
pub(super) fn drain_for(limit: Duration, wait: &Wait<'_>) {
    if bytes() != 0 {
        wait.detached(|| wait::poll(limit, || !advance(true) || bytes() == 0));
    }
}

/// Says whether a mark is outstanding.
fn advance(urgent: bool) -> bool {
    let (free, outstanding) = PARKING.with(|parking| {
        parking.pending.retain(|gpu| !gpu.passed_mark());
        if !parking.pending.is_empty() {
            return (EMPTY, true);
        }
        let free = std::mem::take(&mut parking.marked);
        if !parking.fresh.holds.is_empty() {
            parking.mark(urgent);
        }
        (free, !parking.marked.holds.is_empty())
    });
    drop(free.holds);
    BYTES.fetch_sub(free.bytes, Relaxed);
    outstanding
}

impl Parking {
    const fn new() -> Self {
        Self { fresh: EMPTY, marked: EMPTY, pending: Vec::new(), marked_at: None }
    }

    fn mark(&mut self, urgent: bool) {
        let is_large = urgent || self.fresh.bytes >= LARGE_BATCH;
        if !is_large && self.marked_at.is_some_and(|then| then.elapsed() < MARK_PERIOD) {
            return;
        }
        // Pinned memory is open to every GPU, and a GPU's memory to its peers' copies.
        let gpus: Vec<_> = Gpu::active().collect();
        let is_due = is_large || !gpus.iter().any(|gpu| gpu.marks_by_waiting());
        if is_due && cuda::unless_capturing(|| gpus.iter().all(|gpu| gpu.mark())) == Some(true) {
            (self.marked, self.pending) = (std::mem::take(&mut self.fresh), gpus);
            self.marked_at = Some(Instant::now());
        }
    }
}

/// In a forked child, which has no GPU work.
pub(super) fn clear() {
    drop(PARKING.with(|parking| std::mem::replace(parking, Parking::new())));
    BYTES.store(0, Relaxed);
}
