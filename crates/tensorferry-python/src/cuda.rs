//! What `tensorferry.cuda` needs of the core, and the allocator behind its memory pool.

use std::ffi::{c_int, c_void};

use pyo3::prelude::*;
use tensorferry::cuda::{self, Transport};
use tensorferry::{Group, Wait, pool};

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
pub fn distrusts_cuda_ipc() -> bool {
    cuda::distrusts_ipc()
}

#[pyfunction]
pub fn why_staged(py: Python<'_>, gpu: u32) -> PyResult<Option<String>> {
    blocking(py, |wait| Group::home(wait)?.why_staged(gpu, wait))
}

#[pyfunction]
pub fn require_sharing(py: Python<'_>, gpu: u32) -> PyResult<()> {
    blocking(py, |wait| Group::home(wait)?.require_sharing(gpu, wait))
}

#[pyfunction]
pub fn driver_version(py: Python<'_>) -> PyResult<u32> {
    blocking(py, |_| cuda::driver_version())
}

#[derive(IntoPyObject)]
pub struct Description {
    name: String,
    uuid: String,
    bytes: usize,
    driver_claims_sharing: bool,
    transport: &'static str,
    reason: String,
}

/// With `test`, the transport is what it is once a tensor has been shared.
#[pyfunction]
pub fn describe_gpu(py: Python<'_>, gpu: u32, test: bool) -> PyResult<Description> {
    let cuda::Description { name, uuid, bytes, claims_sharing, transport, .. } =
        blocking(py, |wait| cuda::describe(gpu, test.then_some(wait)))?;
    let (transport, reason) = match transport {
        Transport::Shared(why) => ("shared", why.into()),
        Transport::Staged(why) => ("staged", why),
        Transport::Untested => ("staged", "it is the default on Windows and WSL2".into()),
    };
    Ok(Description { name, uuid, bytes, driver_claims_sharing: claims_sharing, transport, reason })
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
