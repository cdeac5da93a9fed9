//! Queues, and the encoding of what they carry.

mod courier;
#[cfg(feature = "testing")]
pub(crate) mod fuzz;
mod incoming;
mod log;
mod message;
mod outgoing;
mod queue;
mod staging;
mod ticket;
mod wire;

pub use message::{Body, Item, Message, Sending};
pub use queue::Queue;
pub use ticket::Ticket;
