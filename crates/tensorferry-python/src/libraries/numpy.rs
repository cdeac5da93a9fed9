//! NumPy arrays, through NumPy's C interface.

use std::ffi::c_int;
use std::sync::OnceLock;

use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NPY_TYPES, NpyTypes, PY_ARRAY_API};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use tensorferry::{DType, Device, Layout};

use crate::errors::OrRaise;
use crate::runtime::{Owner, keep_alive};
use crate::tensor::Tensor;

/// Whether `object` is exactly an `ndarray`. This never imports NumPy.
#[inline]
pub fn is_array(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    static ARRAY: OnceLock<Py<PyAny>> = OnceLock::new();
    let array = super::when_imported(&ARRAY, intern!(object.py(), "numpy"), "ndarray", |class| Ok(class.unbind()))?;
    Ok(array.is_some_and(|class| object.get_type_ptr() == class.as_ptr().cast()))
}

/// The dtype that a type number alone stands for, if it is a number or a boolean.
#[inline]
pub fn dtype_of(py: Python<'_>, number: u8) -> Option<Bound<'_, PyArrayDescr>> {
    let is_plain =
        c_int::from(number) < NPY_TYPES::NPY_OBJECT as c_int || c_int::from(number) == NPY_TYPES::NPY_HALF as c_int;
    // SAFETY: NumPy returns a new reference to a dtype for each of these numbers.
    is_plain.then(|| unsafe {
        Bound::from_owned_ptr(py, PY_ARRAY_API.PyArray_DescrFromType(py, number.into()).cast()).cast_into_unchecked()
    })
}

/// The type number of `dtype`, if that says all there is to say about it.
#[inline]
fn plain_number(dtype: &Bound<'_, PyArrayDescr>) -> Option<u8> {
    let number = u8::try_from(dtype.num()).ok()?;
    let plain = dtype_of(dtype.py(), number)?;
    // An unpickled dtype is a copy of the plain one.
    let is_copy = || {
        plain.is_equiv_to(dtype)
            && !dtype.has_fields()
            && dtype.getattr(intern!(dtype.py(), "metadata")).is_ok_and(|metadata| metadata.is_none())
    };
    (plain.is(dtype) || is_copy()).then_some(number)
}

/// The most bytes in a scalar of a plain dtype.
const SCALAR_BYTES: usize = 32;

/// Appends the type number, the size and the bytes of `object`, if it is exactly the scalar of a plain dtype.
pub fn write_scalar(object: &Bound<'_, PyAny>, write: impl FnOnce(&[u8])) -> PyResult<bool> {
    static SCALAR: OnceLock<Py<PyAny>> = OnceLock::new();
    let py = object.py();
    let class = super::when_imported(&SCALAR, intern!(py, "numpy"), "generic", |class| Ok(class.unbind()))?;
    if !class.map_or(Ok(false), |class| object.get_type().is_subclass(class.bind(py)))? {
        return Ok(false);
    }
    // SAFETY: it is a scalar, for which NumPy returns a new reference to a dtype.
    let dtype: Bound<'_, PyArrayDescr> = unsafe {
        Bound::from_owned_ptr_or_err(py, PY_ARRAY_API.PyArray_DescrFromScalar(py, object.as_ptr()).cast())?
            .cast_into_unchecked()
    };
    let Some(number) = plain_number(&dtype).filter(|_| dtype.typeobj().is(object.get_type())) else { return Ok(false) };
    let (mut value, size) = ([0u128; SCALAR_BYTES / 16], dtype.itemsize());
    // SAFETY: the value has room, and is aligned, for any plain dtype.
    unsafe { PY_ARRAY_API.PyArray_ScalarAsCtype(py, object.as_ptr(), value.as_mut_ptr().cast()) };
    let mut record = [0; 2 + SCALAR_BYTES];
    record[..2].copy_from_slice(&[number, size as u8]);
    record[2..].copy_from_slice(value.map(u128::to_ne_bytes).as_flattened());
    write(&record[..2 + size]);
    Ok(true)
}

/// The scalar of `dtype`, a plain one, that has these bytes; nothing if they are not as many as it has.
pub fn build_scalar<'py>(dtype: &Bound<'py, PyArrayDescr>, bytes: &[u8]) -> Option<PyResult<Bound<'py, PyAny>>> {
    // SAFETY: NumPy copies as many bytes as the dtype has, and takes over no reference.
    (bytes.len() == dtype.itemsize()).then(|| unsafe {
        let (py, data) = (dtype.py(), bytes.as_ptr().cast_mut().cast());
        Bound::from_owned_ptr_or_err(
            py,
            PY_ARRAY_API.PyArray_Scalar(py, data, dtype.as_dtype_ptr(), std::ptr::null_mut()),
        )
    })
}

fn opaque(dtype: &Bound<'_, PyArrayDescr>) -> DType {
    DType::Opaque(dtype.itemsize() as u32)
}

/// The type of a plain dtype's elements.
fn element_type(dtype: &Bound<'_, PyArrayDescr>) -> DType {
    let code =
        [(b'i', 0), (b'u', 1), (b'f', 2), (b'c', 5), (b'b', 6)].into_iter().find(|(kind, _)| *kind == dtype.kind());
    let named = code
        .zip(u8::try_from(dtype.itemsize() * 8).ok())
        .and_then(|((_, code), bits)| DType::from_dlpack(code, bits, 1));
    named.unwrap_or(opaque(dtype))
}

/// # Safety
/// `object` must be an array, and outlive the result unless `owner` keeps it alive.
#[inline]
unsafe fn view(object: &Bound<'_, PyAny>, dtype: DType, owner: Owner) -> PyResult<tensorferry::Tensor> {
    // SAFETY: the caller's promise.
    unsafe {
        let array = object.cast_unchecked::<PyUntypedArray>();
        let fields = &*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr());
        let layout = Layout::new(dtype, array.shape(), array.strides()).or_raise(object.py())?;
        Ok(tensorferry::Tensor::from_raw(fields.data.cast(), layout, Device::Cpu, owner)
            .read_only_if(fields.flags & NPY_ARRAY_WRITEABLE == 0))
    }
}

/// An array of numbers or booleans as a tensor, with its type number.
///
/// # Safety
/// `object` must be an array, and outlive the result.
#[inline]
pub unsafe fn borrow(object: &Bound<'_, PyAny>) -> PyResult<Option<(tensorferry::Tensor, u8)>> {
    // SAFETY: the caller's promise.
    unsafe {
        let dtype = object.cast_unchecked::<PyUntypedArray>().dtype();
        plain_number(&dtype).map(|number| Ok((view(object, element_type(&dtype), None)?, number))).transpose()
    }
}

/// An array of any dtype that holds no Python objects, kept alive by the result.
pub fn wrap(object: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let dtype = object.cast::<PyUntypedArray>()?.dtype();
    if dtype.has_object() {
        return Err(PyTypeError::new_err(format!(
            "an array of dtype {dtype} holds Python objects, which cannot be shared"
        )));
    }
    let element = match plain_number(&dtype) {
        Some(_) => element_type(&dtype),
        // The package ml_dtypes adds bfloat16 and the like, under the names that we use.
        None => DType::from_name(&dtype.to_string())
            .filter(|_| dtype.num() >= NPY_TYPES::NPY_USERDEF as c_int)
            .unwrap_or(opaque(&dtype)),
    };
    // SAFETY: the owner keeps the array.
    let inner = unsafe { view(object, element, keep_alive(object)) }?;
    Ok(Tensor { inner, numpy_dtype: element.name().is_none().then(|| dtype.into_any().unbind()), has_stream: false })
}

/// An array over the memory of `owner`, a host tensor.
#[inline]
pub fn build<'py>(owner: Bound<'py, Tensor>, dtype: Bound<'py, PyArrayDescr>) -> PyResult<Bound<'py, PyAny>> {
    let (py, tensor) = (owner.py(), &owner.get().inner);
    let layout = tensor.layout();
    if tensor.device() != Device::Cpu {
        return Err(PyTypeError::new_err(format!(
            "NumPy cannot use memory on {}; call .to('cpu') first",
            tensor.device()
        )));
    }
    if dtype.itemsize() != layout.dtype().size() || dtype.has_object() || dtype.has_subarray() {
        return Err(PyValueError::new_err(format!("cannot view {tensor:?} as dtype {dtype}")));
    }
    owner.get().prepare_export(py)?;
    let flags = if tensor.is_read_only() { 0 } else { NPY_ARRAY_WRITEABLE };
    // SAFETY: NumPy copies the shape and strides, and takes over the references to the dtype and the owner.
    unsafe {
        let (class, rank) = (npyffi::get_type_object(py, NpyTypes::PyArray_Type), layout.shape().len() as c_int);
        let (shape, strides) = (layout.shape().as_ptr().cast_mut().cast(), layout.strides().as_ptr().cast_mut());
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            class,
            dtype.into_dtype_ptr(),
            rank,
            shape,
            strides,
            tensor.data_ptr().cast(),
            flags,
            std::ptr::null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        if PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), owner.into_ptr()) != 0 {
            return Err(PyErr::fetch(py));
        }
        Ok(array)
    }
}
