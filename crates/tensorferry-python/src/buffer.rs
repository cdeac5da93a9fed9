//! Python's buffer protocol, in both directions.

use std::ffi::{CStr, c_int};

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use tensorferry::{DType, Device, Layout};

use crate::errors::OrRaise;
use crate::runtime::keep_alive;
use crate::tensor::Tensor;

/// The memory of `view`, which keeps its exporter from moving it and is kept alive by the result.
pub fn import(view: &Bound<'_, PyMemoryView>, dtype: DType) -> PyResult<tensorferry::Tensor> {
    let (py, mut buffer) = (view.py(), ffi::Py_buffer::new());
    let layout = Layout::new(
        dtype,
        &view.getattr("shape")?.extract::<Vec<_>>()?,
        &view.getattr("strides")?.extract::<Vec<_>>()?,
    )
    .or_raise(py)?;
    // SAFETY: the request refuses suboffsets, so the layout describes the memory, and the view outlives the tensor.
    unsafe {
        if ffi::PyObject_GetBuffer(view.as_ptr(), &mut buffer, ffi::PyBUF_RECORDS_RO) != 0 {
            return Err(PyErr::fetch(py));
        }
        let (data, read_only, itemsize) = (buffer.buf.cast(), buffer.readonly != 0, buffer.itemsize);
        ffi::PyBuffer_Release(&mut buffer);
        if itemsize as usize != dtype.size() {
            return Err(PyBufferError::new_err(format!("the buffer's elements have {itemsize} bytes, unlike {dtype}")));
        }
        Ok(tensorferry::Tensor::from_raw(data, layout, Device::Cpu, keep_alive(view)).read_only_if(read_only))
    }
}

fn format_of(dtype: DType) -> Option<&'static CStr> {
    Some(match dtype {
        DType::Bool => c"?",
        DType::Int8 => c"b",
        DType::Int16 => c"h",
        DType::Int32 => c"i",
        DType::Int64 => c"q",
        DType::UInt8 => c"B",
        DType::UInt16 => c"H",
        DType::UInt32 => c"I",
        DType::UInt64 => c"Q",
        DType::Float16 => c"e",
        DType::Float32 => c"f",
        DType::Float64 => c"d",
        DType::Complex64 => c"Zf",
        DType::Complex128 => c"Zd",
        _ => return None,
    })
}

/// Fills in `buffer` for a consumer that asked with `flags`.
///
/// # Safety
/// `buffer` must be valid for a write.
pub unsafe fn export(owner: Bound<'_, Tensor>, buffer: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
    let (tensor, wants) = (&owner.get().inner, |flag: c_int| flags & flag == flag);
    let layout = tensor.layout();
    let refuse = |why: &str| Err(PyBufferError::new_err(format!("{tensor:?} {why}")));
    let Some(format) = format_of(layout.dtype()).filter(|_| tensor.device() == Device::Cpu) else {
        return refuse("has no buffer: that needs host memory, and a dtype that the struct module knows");
    };
    if wants(ffi::PyBUF_WRITABLE) && tensor.is_read_only() {
        return refuse("is read-only");
    }
    let mut filled = ffi::Py_buffer::new();
    (filled.buf, filled.len, filled.readonly) =
        (tensor.data_ptr().cast(), layout.nbytes() as isize, tensor.is_read_only().into());
    (filled.itemsize, filled.ndim) = (layout.dtype().size() as isize, layout.shape().len() as c_int);
    // The tensor is frozen and the buffer keeps it alive, so these stay valid.
    (filled.shape, filled.strides) = (layout.shape().as_ptr().cast_mut().cast(), layout.strides().as_ptr().cast_mut());
    let orders = [(ffi::PyBUF_C_CONTIGUOUS, b'C'), (ffi::PyBUF_F_CONTIGUOUS, b'F'), (ffi::PyBUF_ANY_CONTIGUOUS, b'A')];
    let order = orders
        .into_iter()
        .find(|(flag, _)| wants(*flag))
        .map(|(_, order)| order)
        .or((!wants(ffi::PyBUF_STRIDES)).then_some(b'C'));
    // SAFETY: the description is complete.
    if order.is_some_and(|order| unsafe { ffi::PyBuffer_IsContiguous(&filled, order as _) } == 0) {
        return refuse("is not contiguous in the order asked for");
    }
    if !wants(ffi::PyBUF_STRIDES) {
        filled.strides = std::ptr::null_mut();
    }
    if !wants(ffi::PyBUF_ND) {
        (filled.shape, filled.ndim) = (std::ptr::null_mut(), 1);
    }
    if wants(ffi::PyBUF_FORMAT) {
        filled.format = format.as_ptr().cast_mut();
    }
    owner.get().prepare_export(owner.py())?;
    filled.obj = owner.into_ptr();
    // SAFETY: the caller's promise.
    unsafe { buffer.write(filled) };
    Ok(())
}
