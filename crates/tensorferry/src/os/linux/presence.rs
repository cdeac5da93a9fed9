//! Tells whether a process can still read its mappings, which a closed socket does not: a program
//! may close descriptors that it did not open, as daemons do.
//!
//! The process maps a page of its own for writing. The kernel refuses to seal that page until the
//! mapping is gone, which it is after an exit, a kill or an exec. Forked children do not inherit it.

use std::io;
use std::mem::ManuallyDrop;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;

use super::{Handle, Mapping, fork_depth, page_size, without_fork};

pub(crate) struct Presence {
    page: ManuallyDrop<Mapping>,
    fork_depth: u32,
}

impl Presence {
    /// Returns the presence, and the handle by which another process can ask about it.
    pub fn new() -> io::Result<(Self, Handle)> {
        let handle = fs::memfd_create("tensorferry", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&handle, page_size() as u64)?;
        let page =
            without_fork(|| Mapping::new(&handle, page_size()).and_then(|page| page.hide_from_forks().map(|()| page)))?;
        Ok((Self { page: ManuallyDrop::new(page), fork_depth: fork_depth() }, handle))
    }

    pub fn lasts(handle: &Handle) -> bool {
        fs::fcntl_add_seals(handle, SealFlags::WRITE) == Err(Errno::BUSY)
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        if self.fork_depth == fork_depth() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.page) };
        }
    }
}
