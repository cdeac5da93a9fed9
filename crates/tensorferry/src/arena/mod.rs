//! This process's view of a group's memory: what it has mapped, what it holds, and what its GPUs
//! may still be using.

mod allocate;
mod block;
mod flight;
mod fork;
mod group;
mod hold;
mod janitor;
mod loans;
mod mapping;
mod parking;
pub mod pool;
mod private;
mod sharing;
mod stats;
mod ticket;
mod uninherited;

pub(crate) use allocate::table_full;
pub(crate) use block::Block;
pub(crate) use flight::SendFence;
pub use flight::finish_sends;
pub use group::Group;
pub(crate) use group::Stall;
pub(crate) use hold::{Hold, Holds, Ledger};
pub(crate) use mapping::Span;
pub(crate) use private::{Exposed, PrivateBlock};
pub use stats::{Stats, stats, trim};
pub use ticket::Bearer;
pub(crate) use ticket::{Escort, Stub};
pub(crate) use uninherited::Uninherited;
