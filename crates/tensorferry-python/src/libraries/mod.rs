//! The array libraries that are fast enough only when read and built natively: NumPy and PyTorch.
//! The Python package brings the others here as a pointer or a capsule.

pub mod numpy;
pub mod torch;

use std::sync::OnceLock;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMemoryView, PyString};
use tensorferry::{Device, Layout, cuda::Stream};

use crate::errors::OrRaise;
use crate::runtime::{hook, keep_alive};
use crate::tensor::{ElementType, Tensor};
use crate::{buffer, dlpack};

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
        Some(torch) if torch.is_tensor(array) => torch.read(array, true)?.map(|(tensor, _)| tensor),
        _ => None,
    };
    tensor
        .map(|inner| Tensor { has_stream: true, ..inner.into() })
        .ok_or_else(|| PyTypeError::new_err(format!("cannot wrap this {}", array.get_type())))
}

/// The bytes of a `torch.UntypedStorage` as a `Tensor` that keeps it alive.
#[pyfunction]
pub fn wrap_storage(storage: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    Ok(Tensor { has_stream: true, ..torch::Torch::import(storage.py())?.read_storage(storage)?.into() })
}

/// The stream that PyTorch has current on `gpu`. Asking `torch.cuda` takes as long as a send.
#[pyfunction]
pub fn torch_stream(py: Python<'_>, gpu: u32) -> PyResult<usize> {
    Ok(torch::Torch::import(py)?.current_stream(py, gpu)?.as_raw())
}

/// The tensor in a DLPack capsule, which must be ready on the caller's current stream.
#[pyfunction]
pub fn wrap_capsule(capsule: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    dlpack::import(capsule).map(Tensor::from)
}

/// The memory of an object with the buffer protocol, as elements of `dtype`.
#[pyfunction]
pub fn wrap_buffer(view: &Bound<'_, PyMemoryView>, dtype: ElementType) -> PyResult<Tensor> {
    buffer::import(view, dtype.resolve()?).map(Tensor::from)
}

/// Memory on `gpu` that `owner` keeps alive, ready in the order of `stream`. Without strides, it is row-major.
#[pyfunction]
pub fn wrap_pointer(
    owner: &Bound<'_, PyAny>,
    data: (usize, bool),
    shape: Vec<usize>,
    strides: Option<Vec<isize>>,
    dtype: ElementType,
    gpu: u32,
    stream: usize,
) -> PyResult<Tensor> {
    let ((address, read_only), dtype) = (data, dtype.resolve()?);
    let layout = strides
        .map_or_else(|| Layout::contiguous(dtype, &shape), |strides| Layout::new(dtype, &shape, &strides))
        .or_raise(owner.py())?;
    // SAFETY: this is private to the package, which passes what the array's library told it.
    let tensor = unsafe {
        tensorferry::Tensor::from_raw(address as *mut u8, layout, Device::Cuda(gpu), keep_alive(owner))
            .on_stream(Stream::from_raw(stream))
    };
    Ok(Tensor { has_stream: true, ..tensor.read_only_if(read_only).into() })
}
