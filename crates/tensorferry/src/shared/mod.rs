//! The state that a group keeps in shared memory, and the only code that changes it.
//!
//! Shared types hold indices and offsets, never pointers, and are valid when zeroed. Every change
//! to the control region is a [`Tx`]: it happens under a lock that names its owner, and is logged
//! so that the keeper can undo it if that owner dies.

#[cfg(any(test, feature = "testing"))]
mod audit;
mod control;
mod fence;
mod heap;
mod holds;
mod idle;
mod journal;
mod lock;
mod queue;
mod signal;
mod sync;

pub(crate) use control::{Control, Id, Kind, Lane, MAX_SEGMENTS, MemberId, NONE, Region, Space, UNIT, VERSION};
pub(crate) use fence::{Fence, FenceState};
pub(crate) use heap::Exhausted;
pub(crate) use idle::{SWEEP_PERIOD, Sweep, Swept};
pub(crate) use journal::{MAX_CLAIMS, Tx};
pub(crate) use lock::{Guard, Lock};
pub(crate) use queue::{End, Position, QueueHeader};
pub(crate) use signal::Signal;
