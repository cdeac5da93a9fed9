//! The module's plain functions.

use std::ffi::OsString;

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyFrozenSet};
use tensorferry::{DType, Group};

use crate::errors::OrRaise;
use crate::runtime::blocking;
use crate::tensor::{ElementType, Tensor, parse_device};

#[pyfunction]
pub fn dtype_names(py: Python<'_>) -> PyResult<Bound<'_, PyFrozenSet>> {
    PyFrozenSet::new(py, DType::NAMED.iter().filter_map(|dtype| dtype.name()))
}

#[pyfunction]
pub fn from_bytes(py: Python<'_>, data: &[u8], shape: Vec<usize>, dtype: ElementType) -> PyResult<Tensor> {
    tensorferry::Tensor::from_bytes(data, dtype.resolve()?, &shape).map(Tensor::from).or_raise(py)
}

#[pyfunction]
pub fn empty(shape: Vec<usize>, dtype: ElementType, device: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let (py, dtype, device) = (device.py(), dtype.resolve()?, parse_device(device)?);
    blocking(py, |wait| tensorferry::Tensor::empty(&Group::home(wait)?, dtype, &shape, device, wait)).map(Tensor::from)
}

/// Reports on the shared memory of this process's groups, counting every member's.
#[pyfunction]
pub fn stats(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    let stats = blocking(py, tensorferry::stats)?;
    [
        ("host_bytes_in_use", stats.host_bytes_in_use),
        ("host_bytes_reserved", stats.host_bytes_reserved),
        ("host_bytes_budget", stats.host_bytes_budget),
        ("queue_bytes", stats.queue_bytes),
        ("device_bytes_in_use", stats.device_bytes_in_use),
        ("device_bytes_reserved", stats.device_bytes_reserved),
        ("parked_bytes", stats.parked_bytes),
        ("members", stats.members),
    ]
    .into_py_dict(py)
}

/// Gives free shared memory back to the system now, rather than after a few idle seconds.
#[pyfunction]
pub fn trim(py: Python<'_>) -> PyResult<()> {
    blocking(py, tensorferry::trim)
}

#[pyfunction]
pub fn die_with(pid: u32) -> PyResult<()> {
    Ok(tensorferry::die_with(pid)?)
}

#[pyfunction]
pub fn limits() -> Vec<(&'static str, u64)> {
    tensorferry::limits()
}

#[pyfunction]
pub fn tether(pid: u32) -> PyResult<()> {
    Ok(tensorferry::tether(pid)?)
}

#[pyfunction]
pub fn set_keeper_command(words: Vec<OsString>) {
    tensorferry::keeper::set_command(words);
}

#[pyfunction]
pub fn run_keeper() {
    // SAFETY: only the keeper's command calls this, in an interpreter that has done nothing else.
    unsafe { tensorferry::keeper::main() }
}

#[cfg(feature = "testing")]
#[pyfunction]
#[pyo3(signature = (nth, stop = false))]
pub fn halt_at(nth: u64, stop: bool) {
    tensorferry::testing::halt_at(nth, stop);
}

#[cfg(feature = "testing")]
#[pyfunction]
pub fn decode_body<'py>(py: Python<'py>, body: &[u8], tensors: Vec<Bound<'py, Tensor>>) -> PyResult<Bound<'py, PyAny>> {
    crate::codec::decode(py, body, tensors.iter().map(|tensor| tensor.get().inner.clone().into()), None)
}

#[cfg(feature = "testing")]
#[pyfunction]
pub fn audit(py: Python<'_>) -> PyResult<()> {
    blocking(py, |wait| tensorferry::testing::audit(&Group::home(wait)?, wait))
}
