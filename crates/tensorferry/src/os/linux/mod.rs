//! Linux.

mod fork;
mod futex;
mod link;
mod memory;
mod presence;
mod process;

pub(crate) use fork::{fork_depth, on_fork, without_fork};
pub(crate) use futex::{sleep_on, wake_all};
pub(crate) use link::{Link, Listener, NO_HANDLE_CAUSE, Pollable, doors, user, wait_for_any};
pub(crate) use memory::{
    COMMITS_UP_FRONT, Mapping, OUT_OF_COMMIT, create_memory, create_memory as reserve_memory, is_out_of_commit,
    memory_limit, page_size,
};
pub(crate) use presence::Presence;
#[cfg(feature = "testing")]
pub(crate) use process::halt;
pub(crate) use process::{at_exit, become_daemon, cores, exit_watch, start_daemon};
pub use process::{die_with, tether};

/// An owned kernel object that can be passed to another process: a file descriptor.
pub type Handle = std::os::fd::OwnedFd;

/// The CUDA driver's file name.
pub(crate) const CUDA_DRIVER: &str = "libcuda.so.1";
/// The `CUmemAllocationHandleType` of a [`Handle`].
pub(crate) const CUDA_HANDLE_TYPE: u32 = 1;
/// What the driver writes when it exports a [`Handle`].
pub(crate) type CudaHandle = std::ffi::c_int;

/// Whether this is WSL2, whose GPUs are driven by Windows. A container there has no such variable, and may hide the device.
pub(crate) fn has_windows_gpu_driver() -> bool {
    std::env::var_os("WSL_DISTRO_NAME").is_some()
        || std::path::Path::new("/dev/dxg").exists()
        || rustix::system::uname().release().to_string_lossy().to_lowercase().contains("microsoft")
}

/// The most host memory that we pin. WSL2 may allow as little as 0.5 GB, and other libraries fail without their share.
pub(crate) fn pin_budget() -> usize {
    if has_windows_gpu_driver() { 256 << 20 } else { usize::MAX }
}

/// The limits of this system that a group can run into, by name.
pub fn limits() -> Vec<(&'static str, u64)> {
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    let limits = [
        ("memory_bytes", Some(memory_limit())),
        ("open_files", files),
        ("pin_budget_bytes", has_windows_gpu_driver().then(|| pin_budget() as u64)),
    ];
    limits.into_iter().filter_map(|(name, limit)| Some((name, limit?))).collect()
}

/// Only Windows has attributes for GPU memory that is to be exported.
pub(crate) fn cuda_handle_attributes() -> std::io::Result<*mut std::ffi::c_void> {
    Ok(std::ptr::null_mut())
}

/// The number by which foreign code knows `handle`.
pub fn raw_handle(handle: &Handle) -> isize {
    std::os::fd::AsRawFd::as_raw_fd(handle) as isize
}

/// Takes over a handle from foreign code, and keeps it from programs that this process executes.
///
/// # Safety
/// `raw` must be open, and nothing else may close it.
pub unsafe fn adopt_handle(raw: isize) -> std::io::Result<Handle> {
    // SAFETY: the caller hands over an open descriptor.
    let handle: Handle = unsafe { std::os::fd::FromRawFd::from_raw_fd(raw as i32) };
    rustix::io::fcntl_setfd(&handle, rustix::io::FdFlags::CLOEXEC)?;
    Ok(handle)
}

/// Duplicates a handle that foreign code owns.
///
/// # Safety
/// `raw` must stay open during the call.
pub unsafe fn duplicate_handle(raw: isize) -> std::io::Result<Handle> {
    // SAFETY: the caller keeps the descriptor open.
    unsafe { std::os::fd::BorrowedFd::borrow_raw(raw as i32) }.try_clone_to_owned()
}
