//! What the lock and the signal are built from. `tests/loom.rs` puts a model in its place.

pub(super) use std::sync::atomic::{AtomicU32, fence};

pub(super) use crate::os::{sleep_on, wake_all};
pub(super) use crate::wait::spin;

/// Critical sections last well under a microsecond, so this many tries outlast a running owner.
pub(super) const TRIES: usize = 100;
