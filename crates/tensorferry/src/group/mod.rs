//! Membership of a group, and the keeper that looks after it.
//!
//! The keeper holds every segment's handle and hands it to members. Each member keeps one
//! connection to it open, its lifeline; when that closes, the keeper repairs whatever the member
//! was doing and releases what it held. The keeper exits when the last connection closes.

mod estate;
#[cfg(feature = "testing")]
pub(crate) mod fuzz;
mod member;
mod protocol;
mod server;
mod survey;
mod vault;

pub(crate) use member::{Enrolment, Member, other_version, receive};
pub(crate) use server::serve;
pub use survey::{Holdings, QueueSurvey, Survey, survey};
