//! The array libraries that are fast enough only when read and built natively: NumPy and PyTorch.
//! The Python package brings the others here as a pointer or a capsule.

pub mod numpy;
pub mod torch;

use std::sync::OnceLock;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use tensorferry::{DType, Device, Layout, Stream};

use crate::dlpack;
use crate::errors::OrRaise;
use crate::runtime::{hook, keep_alive};
use crate::tensor::Tensor;

/// What `make` builds from the attribute `name` of a module, once someone else has imported that module.
#[inline]
fn when_imported<'py, T>(
    cell: &'static OnceLock<T>,
    module: &Bound<'py, PyString>,
    name: &str,
    make: impl FnOnce(Bound<'py, PyAny>) -> PyResult<T>,
) -> PyResult<Option<&'static T>> {
    if let Some(value) = cell.get() {
        return Ok(Some(value));
    }
    let module = hook!(module.py(), "sys", "modules")?.cast::<PyDict>()?.get_item(module)?;
    // The attribute is missing while another thread is still importing the module.
    let made = module.and_then(|module| module.getattr(name).ok()).map(make).transpose()?;
    Ok(made.map(|value| cell.get_or_init(|| value)))
}

/// A NumPy array or a plain torch tensor as a `Tensor` that keeps it alive.
#[pyfunction]
pub fn wrap_array(array: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let py = array.py();
    if numpy::is_array(array)? {
        return numpy::wrap(array);
    }
    let tensor = match torch::Torch::get(py)? {
        Some(torch) if torch.is_tensor(array) => torch.read(array, true)?,
        _ => None,
    };
    tensor
        .map(|inner| Tensor { has_stream: true, ..inner.into() })
        .ok_or_else(|| PyTypeError::new_err(format!("cannot wrap this {}", array.get_type())))
}

/// The tensor in a DLPack capsule, ready on the legacy default stream.
#[pyfunction]
pub fn wrap_capsule(capsule: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    dlpack::import(capsule).map(Tensor::from)
}

/// GPU memory that `owner` keeps alive, as elements of `itemsize` bytes, ready in the order of `stream`.
#[pyfunction]
pub fn wrap_pointer(
    owner: &Bound<'_, PyAny>,
    address: usize,
    shape: Vec<usize>,
    strides: Vec<isize>,
    itemsize: u32,
    gpu: u32,
    stream: usize,
) -> PyResult<Tensor> {
    let layout = Layout::new(DType::Opaque(itemsize), &shape, &strides).or_raise(owner.py())?;
    // SAFETY: this is private to the package, whose adapters pass what the array's library told them.
    let tensor = unsafe {
        tensorferry::Tensor::from_raw(address as *mut u8, layout, Device::Cuda(gpu), keep_alive(owner))
            .on_stream(Stream::from_raw(stream))
    };
    Ok(Tensor { inner: tensor, numpy_dtype: None, has_stream: true })
}
