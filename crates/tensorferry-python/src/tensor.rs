//! `tensorferry.Tensor`.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tensorferry::{DType, Device, Group, Wait, cuda::Stream};

use crate::errors::OrRaise;
use crate::libraries::numpy;
use crate::runtime::{blocking, hook};
use crate::{buffer, dlpack};

/// A dtype by its name, or an opaque one by its size.
#[derive(FromPyObject, IntoPyObject)]
pub enum ElementType {
    Name(String),
    Size(u32),
}

impl ElementType {
    pub fn resolve(self) -> PyResult<DType> {
        match self {
            Self::Name(name) => DType::from_name(&name)
                .ok_or_else(|| PyTypeError::new_err(format!("tensorferry has no dtype {name:?}"))),
            Self::Size(size) => Ok(DType::Opaque(size)),
        }
    }
}

impl From<DType> for ElementType {
    fn from(dtype: DType) -> Self {
        dtype.name().map_or(Self::Size(dtype.size() as u32), |name| Self::Name(name.into()))
    }
}

/// Memory with a dtype, a shape, strides and a device. It computes nothing: view it with
/// `numpy()`, `torch()` or any library's `from_dlpack`, none of which copies.
#[pyclass(frozen, weakref, module = "tensorferry")]
pub struct Tensor {
    pub inner: tensorferry::Tensor,
    /// The dtype, when only NumPy can name it.
    pub numpy_dtype: Option<Py<PyAny>>,
    /// Whether an adapter has set the stream, for the send that it is part of.
    pub has_stream: bool,
}

impl From<tensorferry::Tensor> for Tensor {
    #[inline]
    fn from(inner: tensorferry::Tensor) -> Self {
        Self { inner, numpy_dtype: None, has_stream: false }
    }
}

/// A device in any library's spelling.
pub fn parse_device(device: &Bound<'_, PyAny>) -> PyResult<Device> {
    let index: Option<u32> = hook!(device.py(), "tensorferry._gpu", "gpu_index")?.call1((device,))?.extract()?;
    Ok(index.map_or(Device::Cpu, Device::Cuda))
}

impl Tensor {
    /// The core's tensor, on the stream that the caller's libraries have current.
    pub fn on_current_stream(&self, py: Python<'_>) -> PyResult<tensorferry::Tensor> {
        let (Device::Cuda(index), false) = (self.inner.device(), self.has_stream) else {
            return Ok(self.inner.clone());
        };
        let stream = hook!(py, "tensorferry._gpu", "current_stream")?.call1((index,))?.extract()?;
        // SAFETY: the stream is current in this thread, so it outlives this thread's call.
        Ok(self.inner.clone().on_stream(unsafe { Stream::from_raw(stream) }))
    }

    /// Another tensor with this one's dtype.
    fn like(&self, py: Python<'_>, inner: tensorferry::Tensor) -> Self {
        Self {
            numpy_dtype: self.numpy_dtype.as_ref().map(|dtype| dtype.clone_ref(py)),
            ..inner.on_stream(Stream::default()).into()
        }
    }

    pub fn copy_to(&self, py: Python<'_>, device: Device) -> PyResult<tensorferry::Tensor> {
        let source = self.on_current_stream(py)?;
        blocking(py, |wait| source.copy_to(device, &Group::home(wait)?, wait))
    }
}

#[pymethods]
impl Tensor {
    /// The length of each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.inner.layout().shape())
    }

    /// The bytes from one element to the next in each dimension, as in NumPy.
    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.inner.layout().strides())
    }

    /// The name of the element type, such as `"float32"`.
    #[getter]
    pub fn dtype(&self, py: Python<'_>) -> String {
        self.numpy_dtype
            .as_ref()
            .map_or_else(|| self.inner.layout().dtype().to_string(), |dtype| dtype.bind(py).to_string())
    }

    /// `"cpu"`, or `"cuda:1"`.
    #[getter]
    fn device(&self) -> String {
        self.inner.device().to_string()
    }

    /// The address of the first element. It is valid only while the tensor is alive.
    #[getter]
    fn data_ptr(&self) -> usize {
        self.inner.data_ptr() as usize
    }

    /// The bytes in all the elements.
    #[getter]
    fn nbytes(&self) -> usize {
        self.inner.layout().nbytes()
    }

    /// Whether it was shared on purpose, and so is sent by reference.
    fn is_shared(&self) -> bool {
        self.inner.is_shared()
    }

    /// A NumPy array over the same memory, which must be on the host.
    fn numpy<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let py = this.py();
        let dtype = match &this.get().numpy_dtype {
            Some(dtype) => dtype.bind(py).clone(),
            None => hook!(py, "tensorferry._libraries.numpy", "dtype_named")?.call1((this.get().dtype(py),))?,
        };
        numpy::build(this.clone(), dtype.cast_into()?)
    }

    /// A torch tensor over the same memory. PyTorch has neither read-only memory nor negative
    /// strides, so for those it is a copy, or an error if `copy` is false.
    #[pyo3(signature = (copy = None))]
    fn torch<'py>(&self, py: Python<'py>, copy: Option<bool>) -> PyResult<Bound<'py, PyAny>> {
        self.to_torch(py, copy)
    }

    /// This tensor if it is on `device`, or else a copy there.
    fn to<'py>(this: &Bound<'py, Self>, device: &Bound<'py, PyAny>) -> PyResult<Bound<'py, Self>> {
        let (py, tensor, device) = (this.py(), this.get(), parse_device(device)?);
        if device == tensor.inner.device() {
            Ok(this.clone())
        } else {
            Bound::new(py, tensor.like(py, tensor.copy_to(py, device)?))
        }
    }

    /// The same memory on `device` if that can reach it, or else a copy, as `copy` allows.
    fn _place(&self, py: Python<'_>, device: &Bound<'_, PyAny>, copy: Option<bool>) -> PyResult<Self> {
        let (source, device) = (self.on_current_stream(py)?, parse_device(device)?);
        let alias = |wait: &Wait<'_>| source.alias_on(device, wait)?.map(|alias| alias.mark_ready(wait)).transpose();
        let placed = match if copy == Some(true) { None } else { blocking(py, alias)? } {
            Some(alias) => alias,
            None if copy == Some(false) => {
                return Err(PyValueError::new_err(format!(
                    "{device} cannot reach this memory on {}, and copy=False",
                    source.device()
                )));
            }
            None => self.copy_to(py, device)?,
        };
        Ok(self.like(py, placed))
    }

    /// Checks that it is GPU memory, and that its GPU exists. With `trust_pointer`, it is on the one that the pointer names.
    fn _located(&self, py: Python<'_>, trust_pointer: bool) -> PyResult<Self> {
        let locate = |wait: &Wait<'_>| {
            let device = self.inner.locate(wait)?.filter(|_| trust_pointer).unwrap_or(self.inner.device());
            self.inner.clone().assume_on(device, wait)
        };
        Ok(Self { inner: blocking(py, locate)?, has_stream: self.has_stream, ..self.like(py, self.inner.clone()) })
    }

    fn _synchronise(&self, py: Python<'_>) -> PyResult<()> {
        let tensor = self.on_current_stream(py)?;
        blocking(py, |wait| tensor.synchronise(wait))
    }

    /// Makes it ready on the current stream.
    fn _order(&self, py: Python<'_>) -> PyResult<()> {
        self.export(py, None, None).map(drop)
    }

    /// Whether it must not be written.
    #[getter]
    fn readonly(&self) -> bool {
        self.inner.is_read_only()
    }

    /// A tensor with these contents that is shared on purpose. It has the same memory if that is in the arena already.
    fn _share(&self, py: Python<'_>) -> PyResult<Self> {
        let source = self.on_current_stream(py)?;
        Ok(self.like(py, blocking(py, |wait| source.share(&Group::home(wait)?, wait))?))
    }

    /// The arguments of `from_bytes` for this host tensor.
    fn _to_bytes(&self, py: Python<'_>) -> PyResult<(Vec<u8>, &[usize], ElementType)> {
        Ok((self.inner.to_bytes().or_raise(py)?, self.inner.layout().shape(), self.inner.layout().dtype().into()))
    }

    fn _copy_on_write(&self, py: Python<'_>) -> PyResult<Self> {
        Ok(self.like(py, blocking(py, |wait| self.inner.copy_on_write(wait))?))
    }

    fn _private_users(&self) -> Option<usize> {
        self.inner.private_users()
    }

    fn _is_in_arena(&self) -> bool {
        self.inner.is_in_arena()
    }

    /// The same memory with another NumPy dtype, or with none.
    fn _with_dtype(&self, numpy_dtype: Option<Py<PyAny>>) -> Self {
        Self { inner: self.inner.clone(), numpy_dtype, has_stream: self.has_stream }
    }

    #[getter]
    fn _numpy_dtype(&self) -> Option<&Py<PyAny>> {
        self.numpy_dtype.as_ref()
    }

    #[pyo3(signature = (dtype = None, copy = None))]
    fn __array__<'py>(
        this: &Bound<'py, Self>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        hook!(this.py(), "tensorferry._libraries.numpy", "convert")?.call1((Self::numpy(this)?, dtype, copy))
    }

    #[getter]
    fn __cuda_array_interface__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        hook!(this.py(), "tensorferry._interface", "describe")?.call1((this,))
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        buffer: *mut pyo3::ffi::Py_buffer,
        flags: std::ffi::c_int,
    ) -> PyResult<()> {
        // SAFETY: the interpreter passes a buffer to fill in.
        unsafe { buffer::export(this, buffer, flags) }
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        let device = dlpack::device_of(self.inner.device());
        (device.device_type.0, device.device_id)
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.to_capsule(py, stream, max_version, dl_device, copy)
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        hook!(this.py(), "tensorferry._tensor", "reduce_by_value")?.call1((this,))
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!(
            "tensorferry.Tensor(shape={}, dtype='{}', device='{}')",
            self.shape(py)?,
            self.dtype(py),
            self.device()
        ))
    }
}
