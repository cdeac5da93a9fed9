#![doc = include_str!("../README.md")]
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
