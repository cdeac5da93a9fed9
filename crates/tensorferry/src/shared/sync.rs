//! What the lock and the signal are built from.

pub(super) use std::sync::atomic::{AtomicU32, fence};

pub(super) use crate::os::{sleep_on, wake_all};
pub(super) use crate::wait::spin;
