//! The operating system: shared memory, waiting, handle passing, processes and fork.
//!
//! Nothing above this layer knows which system it runs on.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
pub use linux::*;

#[cfg(not(target_os = "linux"))]
compile_error!("tensorferry supports Linux only");
