//! Shared memory and address space on Linux. As with the real driver, forked children get neither.

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd};

pub use unmap as unreserve;

pub type Exported = i32;
pub const HANDLE_TYPE: u32 = 1;

pub struct Section(File);

impl Section {
    pub fn new(len: usize) -> Option<Self> {
        // SAFETY: the descriptor is new.
        let file = unsafe { File::from_raw_fd(libc::memfd_create(c"simulated GPU".as_ptr(), libc::MFD_CLOEXEC)) };
        file.set_len(len as u64).ok().map(|()| Self(file))
    }

    pub fn export(&self) -> Option<Exported> {
        self.0.try_clone().ok().map(File::into_raw_fd)
    }

    pub fn import(exported: isize) -> Option<Self> {
        // SAFETY: the caller of the driver keeps the descriptor open during the call.
        unsafe { BorrowedFd::borrow_raw(exported as i32) }.try_clone_to_owned().ok().map(|file| Self(file.into()))
    }

    pub fn map(&self, len: usize) -> Option<usize> {
        map(len, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, self.0.as_raw_fd())
    }
}

fn map(len: usize, access: i32, flags: i32, descriptor: i32) -> Option<usize> {
    // SAFETY: the kernel picks an unused address.
    let address = unsafe { libc::mmap(std::ptr::null_mut(), len, access, flags, descriptor, 0) };
    (address != libc::MAP_FAILED).then_some(address as usize).inspect(|address| hide_from_forks(*address, len))
}

pub fn reserve(len: usize) -> usize {
    map(len, libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1).expect("address space")
}

pub fn unmap(address: usize, len: usize) {
    // SAFETY: the range came from `map`.
    unsafe { libc::munmap(address as *mut _, len) };
}

pub fn hide_from_forks(address: usize, len: usize) {
    // SAFETY: this changes no contents.
    unsafe { libc::madvise(address as *mut _, len, libc::MADV_DONTFORK) };
}
