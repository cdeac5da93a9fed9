//! What `tensorferry.cuda` needs of the core, and the allocator behind its memory pool.

use std::ffi::{c_int, c_void};

use pyo3::prelude::*;
use tensorferry::{Wait, cuda, pool};

use crate::runtime::blocking;

#[pyfunction]
pub fn device_count(py: Python<'_>) -> usize {
    py.detach(cuda::device_count)
}

#[pyfunction]
pub fn is_initialised() -> bool {
    cuda::is_initialised()
}

#[pyfunction]
pub fn active_contexts() -> Vec<u32> {
    cuda::active_contexts()
}

#[pyfunction]
pub fn bound_device() -> Option<u32> {
    cuda::bound_device()
}

#[pyfunction]
pub fn finish_sends(py: Python<'_>) -> PyResult<()> {
    blocking(py, tensorferry::finish_sends)
}

#[pyfunction]
pub fn capture_started() {
    cuda::capture_started();
}

#[pyfunction]
pub fn capture_ended() {
    cuda::capture_ended();
}

/// PyTorch's pluggable allocator calls this. A null result makes it free its caches, and then raise.
#[unsafe(no_mangle)]
extern "C" fn tensorferry_pool_allocate(len: usize, gpu: c_int, _stream: *mut c_void) -> usize {
    // On another thread: this one holds PyTorch's allocator lock, and reclaiming memory may drop tensors.
    let allocate = move || pool::allocate(gpu as u32, len, &Wait::forever()).ok();
    std::thread::Builder::new().spawn(allocate).ok().and_then(|thread| thread.join().ok()?).unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn tensorferry_pool_free(address: usize, _len: usize, _gpu: c_int, _stream: *mut c_void) {
    pool::free(address);
}
