//! The operating system: shared memory, waiting, handle passing, processes and fork.
//!
//! Nothing above this layer knows which system it runs on.

mod common;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(test)]
mod tests;
#[cfg(windows)]
mod windows;

pub(crate) use common::{
    AfterFork, BeforeFork, Guarded, Received, Side, helper_command, random, set_helper_command, stranger,
};
#[cfg(target_os = "linux")]
pub use linux::*;
#[cfg(windows)]
pub use windows::*;

#[cfg(not(any(target_os = "linux", windows)))]
compile_error!("tensorferry supports Linux and Windows only");
