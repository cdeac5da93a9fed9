//! Queues and publications, and the encoding of what they carry.

mod courier;
#[cfg(feature = "testing")]
pub(crate) mod fuzz;
mod incoming;
mod log;
mod message;
mod outgoing;
mod publication;
mod queue;
mod snapshots;
mod staging;
mod ticket;
#[doc(hidden)]
pub mod value;
mod wire;

pub use message::{Body, Item, Message, Sending};
pub use publication::{Part, Publisher, Subscriber, Version};
pub use queue::Queue;
pub use ticket::Ticket;
pub use value::Value;
