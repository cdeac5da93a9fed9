//! The release fence.
//!
//! No library's allocator tracks our memory, so a dropped GPU block or pinned block may still be
//! read by queued work on any stream. It is parked until an event that covers every stream has
//! passed. Recording that event breaks a graph capture, so it is done only in a user's call to
//! us, and only while nobody captures. It is polled and never waited for: it covers kernels that
//! may be waiting for this very thread.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use super::{Hold, Holds};
use crate::cuda::{self, Gpu};
use crate::os::Guarded;
use crate::testing::{Mechanism, without};
use crate::{Wait, wait};

/// How long an allocation that is about to fail polls for parked blocks.
pub(super) const PATIENCE: Duration = Duration::from_secs(1);
/// A mark costs as much as a small message, so small batches get one this often at most.
const MARK_PERIOD: Duration = Duration::from_millis(1);
/// Asking whether a mark has passed costs a tenth of that, so a thread does so this often at most for them.
const LOOK_PERIOD: Duration = Duration::from_micros(100);
/// This many bytes are marked at once, even on a driver that can only do so by synchronising.
const LARGE_BATCH: usize = 64 << 20;
/// How long an idle GPU takes to pass a mark, and how often calls check whether it is idle.
const IDLE_MARK: Duration = Duration::from_micros(300);
const IDLE_CHECK: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Batch {
    holds: Holds,
    private: Vec<Box<dyn Send>>,
    bytes: usize,
}

impl Batch {
    fn is_empty(&self) -> bool {
        self.holds.0.is_empty() && self.private.is_empty()
    }
}

struct Parking {
    /// Dropped since the last mark.
    fresh: Batch,
    /// Dropped before it, and free once all of `pending` have passed it.
    marked: Batch,
    pending: Vec<&'static Gpu>,
    marked_at: Option<Instant>,
}

const EMPTY: Batch = Batch { holds: Holds(Vec::new()), private: Vec::new(), bytes: 0 };
static PARKING: Guarded<Parking> = Guarded::new(Parking::new());
type Retired = (Vec<Box<dyn Send>>, Option<Instant>);
/// What is to be freed once the GPUs are idle, and when the GPUs were last found busy.
static RETIRED: Guarded<Retired> = Guarded::new((Vec::new(), None));
static ANY_RETIRED: AtomicBool = AtomicBool::new(false);
static BYTES: AtomicUsize = AtomicUsize::new(0);

pub(super) fn park(hold: Hold, bytes: usize) {
    add(bytes, |batch| batch.holds.0.push(hold));
}

/// Parks GPU memory that is outside the arena.
pub(super) fn park_private(block: Box<dyn Send>, bytes: usize) {
    add(bytes, |batch| batch.private.push(block));
}

fn add(bytes: usize, keep: impl FnOnce(&mut Batch)) {
    if Gpu::in_use() && !without(Mechanism::ReleaseFence) {
        PARKING.with(|parking| {
            keep(&mut parking.fresh);
            parking.fresh.bytes += bytes;
            BYTES.fetch_add(bytes, Relaxed);
        });
    }
}

/// Takes a pinned mapping or private GPU memory that nothing uses. Freeing either waits for all queued GPU work, and stalls
/// every other thread's, so it is left until there is none.
pub(super) fn free_when_idle(mapping: Box<dyn Send>) {
    RETIRED.with(|(mappings, _)| {
        mappings.push(mapping);
        ANY_RETIRED.store(true, Relaxed);
    });
}

/// Frees those if the GPUs turn out to be idle within `patience`.
fn free_if_idle(patience: Duration, urgent: bool) {
    let due = RETIRED.with(|(mappings, tried)| {
        let is_due = urgent || tried.is_none_or(|then| then.elapsed() > IDLE_CHECK);
        is_due.then(|| {
            *tried = Some(Instant::now());
            ANY_RETIRED.store(false, Relaxed);
            std::mem::take(mappings)
        })
    });
    let mut mappings = due.unwrap_or_default();
    if !mappings.is_empty() {
        let gpus: Vec<_> = Gpu::active().collect();
        // A later mark covers whatever an earlier one did, so parked blocks stay safe.
        cuda::unless_capturing(|| {
            if gpus.iter().all(|gpu| gpu.mark()) && wait::spin(patience, || gpus.iter().all(|gpu| gpu.passed_mark())) {
                mappings.clear();
            }
        });
        mappings.into_iter().for_each(free_when_idle);
    }
}

pub(super) fn bytes() -> usize {
    BYTES.load(Relaxed)
}

/// Releases the blocks whose mark has passed, and marks the rest.
#[inline]
pub(super) fn drain(wait: &Wait<'_>) {
    if bytes() != 0 && is_worth_a_look() {
        wait.detached(|| advance(false));
    }
    if ANY_RETIRED.load(Relaxed) {
        wait.detached(|| free_if_idle(IDLE_MARK, false));
    }
}

fn is_worth_a_look() -> bool {
    thread_local!(static LOOKED_AT: Cell<Option<Instant>> = const { Cell::new(None) });
    let now = Instant::now();
    let is_due = bytes() >= LARGE_BATCH || LOOKED_AT.get().is_none_or(|then| now - then > LOOK_PERIOD);
    is_due.then(|| LOOKED_AT.set(Some(now))).is_some()
}

/// Drains for up to `limit`, or until nothing is parked.
pub(super) fn drain_for(limit: Duration, wait: &Wait<'_>) {
    if bytes() != 0 {
        wait.detached(|| wait::poll(limit, || !advance(true) || bytes() == 0));
    }
    if ANY_RETIRED.load(Relaxed) {
        wait.detached(|| free_if_idle(limit, true));
    }
}

/// Releases the blocks whose mark has passed. That breaks no capture, so any thread may.
pub(super) fn release_passed() {
    if bytes() != 0 {
        step(|_| ());
    }
}

/// Says whether a mark is outstanding.
fn advance(urgent: bool) -> bool {
    step(|parking| parking.mark(urgent))
}

fn step(mark: impl FnOnce(&mut Parking)) -> bool {
    let (free, outstanding) = PARKING.with(|parking| {
        parking.pending.retain(|gpu| !gpu.passed_mark());
        if !parking.pending.is_empty() {
            return (EMPTY, true);
        }
        let free = std::mem::take(&mut parking.marked);
        if !parking.fresh.is_empty() {
            mark(parking);
        }
        (free, !parking.marked.is_empty())
    });
    drop((free.holds, free.private));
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
    RETIRED.with(|(mappings, _)| mappings.clear());
    ANY_RETIRED.store(false, Relaxed);
}
