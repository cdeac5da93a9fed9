//! Moves tensors between processes and GPUs.
//!
//! Processes that share an arena of host and GPU memory form a [`Group`]. A [`Queue`] carries
//! bytes and [`Tensor`]s between them by sending offsets into that arena. Any of them may be killed
//! at any moment: the group's [`keeper`] repairs what it was doing and releases what it held.
//!
//! The crate builds without a CUDA toolkit, and loads the driver when a GPU is first used.

#![warn(missing_docs)]

mod arena;
mod channel;
pub mod cuda;
mod error;
mod group;
pub mod keeper;
mod os;
mod shared;
mod tensor;
#[doc(hidden)]
pub mod testing;
mod trial;
mod wait;

pub use arena::{Bearer, Group, Stats, finish_sends, pool, stats, trim};
pub use channel::{Body, Item, Message, Part, Publisher, Queue, Sending, Subscriber, Ticket, Value, Version, value};
pub use error::{Error, Receipt, Result};
pub use group::{Holdings, QueueSurvey, Survey, survey};
pub use os::{Handle, adopt_handle, die_with, duplicate_handle, limits, raw_handle, tether};
pub use tensor::{DType, Device, Element, Layout, Tensor};
pub use wait::{Runtime, Wait};
