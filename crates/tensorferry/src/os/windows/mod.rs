//! Windows.

mod doors;
mod fork;
mod futex;
mod link;
mod listener;
mod memory;
mod poll;
mod process;
mod security;

use std::io;
use std::os::windows::io::{AsRawHandle, BorrowedHandle, FromRawHandle};

use windows_sys::Win32::Foundation::{HANDLE, HANDLE_FLAG_INHERIT, INVALID_HANDLE_VALUE, SetHandleInformation};

pub(crate) use doors::doors;
pub(crate) use fork::{fork_depth, on_fork, without_fork};
pub(crate) use futex::{sleep_on, wake_all};
pub(crate) use link::{Link, NO_HANDLE_CAUSE};
pub(crate) use listener::Listener;
pub use memory::limits;
pub(crate) use memory::{
    COMMITS_UP_FRONT, Mapping, OUT_OF_COMMIT, create_memory, is_out_of_commit, memory_limit, page_size, reserve_memory,
};
pub(crate) use poll::{Pollable, wait_for_any};
#[cfg(feature = "testing")]
pub(crate) use process::halt;
pub(crate) use process::{Presence, at_exit, become_daemon, cores, exit_watch, start_daemon};
pub use process::{die_with, tether};
pub(crate) use security::{cuda_handle_attributes, user};

/// An owned kernel object that can be passed to another process.
pub type Handle = std::os::windows::io::OwnedHandle;

/// The CUDA driver's file name.
pub(crate) const CUDA_DRIVER: &str = "nvcuda.dll";
/// The `CUmemAllocationHandleType` of a [`Handle`].
pub(crate) const CUDA_HANDLE_TYPE: u32 = 2;
/// What the driver writes when it exports a [`Handle`].
pub(crate) type CudaHandle = isize;

pub(crate) fn has_windows_gpu_driver() -> bool {
    true
}

/// The most host memory that we pin. The driver may pin about half of the RAM, and other libraries fail without their share.
pub(crate) fn pin_budget() -> usize {
    (memory_limit() / 8) as usize
}

/// The number by which foreign code knows `handle`.
pub fn raw_handle(handle: &Handle) -> isize {
    handle.as_raw_handle() as isize
}

/// Takes over a handle from foreign code, and keeps it from programs that this process starts.
///
/// # Safety
/// `raw` must be open, and nothing else may close it.
pub unsafe fn adopt_handle(raw: isize) -> io::Result<Handle> {
    // SAFETY: the caller hands over an open handle.
    unsafe {
        let handle = own(raw as HANDLE)?;
        check(SetHandleInformation(handle.as_raw_handle(), HANDLE_FLAG_INHERIT, 0)).map(|()| handle)
    }
}

/// Duplicates a handle that foreign code owns.
///
/// # Safety
/// `raw` must stay open during the call.
pub unsafe fn duplicate_handle(raw: isize) -> io::Result<Handle> {
    // SAFETY: the caller keeps the handle open.
    unsafe { BorrowedHandle::borrow_raw(raw as HANDLE) }.try_clone_to_owned()
}

/// The outcome of the call that has just returned `succeeded`.
fn check(succeeded: i32) -> io::Result<()> {
    if succeeded == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// The outcome of the call that has just returned `raw`.
///
/// # Safety
/// Unless it stands for a failure, `raw` must be open, and nothing else may close it.
unsafe fn own(raw: HANDLE) -> io::Result<Handle> {
    // SAFETY: the caller's promise.
    check((!raw.is_null() && raw != INVALID_HANDLE_VALUE).into()).map(|()| unsafe { Handle::from_raw_handle(raw) })
}

fn is(error: &io::Error, code: u32) -> bool {
    error.raw_os_error() == Some(code as i32)
}

fn wide(text: &str) -> Vec<u16> {
    text.encode_utf16().chain([0]).collect()
}

fn milliseconds(limit: std::time::Duration) -> u32 {
    limit.as_micros().div_ceil(1000).min(u128::from(u32::MAX - 1)) as u32
}
