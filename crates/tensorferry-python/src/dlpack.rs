//! DLPack: describing our tensors to other libraries, and reading their descriptions.

use std::ffi::CStr;

use dlpark::DlpackFlags;
use dlpark::ffi::{
    DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned, DLPackVersion,
    DLTensor,
};
use pyo3::exceptions::{PyBufferError, PyTypeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use smallvec::SmallVec;
use tensorferry::{DType, Device, Layout, Tensor};

use crate::errors::OrRaise;
use crate::runtime::{Owner, keep_alive};

/// The most dimensions that a layout takes. It is checked before the shape is read.
const MAX_RANK: i32 = 255;

/// The two kinds of capsule: DLPack 1.x, and the legacy one with no version and no flags.
pub trait Managed: Sized {
    const NAME: &CStr;
    const USED: &CStr;
    fn new(tensor: DLTensor, flags: DlpackFlags, deleter: unsafe extern "C" fn(*mut Self)) -> Self;
    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)>;
    /// The description, and whether the memory is read-only.
    fn contents(&self) -> PyResult<(&DLTensor, bool)>;
}

impl Managed for DLManagedTensorVersioned {
    const NAME: &CStr = c"dltensor_versioned";
    const USED: &CStr = c"used_dltensor_versioned";

    fn new(dl_tensor: DLTensor, flags: DlpackFlags, deleter: unsafe extern "C" fn(*mut Self)) -> Self {
        Self {
            version: DLPackVersion::CURRENT,
            manager_ctx: std::ptr::null_mut(),
            deleter: Some(deleter),
            flags,
            dl_tensor,
        }
    }

    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)> {
        self.deleter
    }

    fn contents(&self) -> PyResult<(&DLTensor, bool)> {
        match self.version.major {
            1 => Ok((&self.dl_tensor, self.flags.contains(DlpackFlags::READ_ONLY))),
            major => Err(PyBufferError::new_err(format!("DLPack version {major} is not supported"))),
        }
    }
}

impl Managed for DLManagedTensor {
    const NAME: &CStr = c"dltensor";
    const USED: &CStr = c"used_dltensor";

    fn new(dl_tensor: DLTensor, _: DlpackFlags, deleter: unsafe extern "C" fn(*mut Self)) -> Self {
        Self { dl_tensor, manager_ctx: std::ptr::null_mut(), deleter: Some(deleter) }
    }

    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)> {
        self.deleter
    }

    fn contents(&self) -> PyResult<(&DLTensor, bool)> {
        Ok((&self.dl_tensor, false))
    }
}

/// What a consumer's pointer leads to: the description comes first.
#[repr(C)]
struct Export<M> {
    managed: M,
    tensor: Tensor,
    /// The shape, then the strides in elements.
    dims: SmallVec<[i64; 8]>,
}

pub fn device_of(device: Device) -> DLDevice {
    match device {
        Device::Cpu => DLDevice { device_type: DLDeviceType::CPU, device_id: 0 },
        Device::Cuda(index) => DLDevice { device_type: DLDeviceType::CUDA, device_id: index as i32 },
    }
}

/// Describes `tensor` for a consumer, who must call the deleter. Any thread may.
#[inline]
pub fn export<M: Managed>(tensor: Tensor, copied: bool) -> PyResult<*mut M> {
    unsafe extern "C" fn delete<M>(managed: *mut M) {
        // SAFETY: the pointer came from `export`, and DLPack lets it be deleted once.
        let export = unsafe { Box::from_raw(managed.cast::<Export<M>>()) };
        // SAFETY: neither function needs the GIL.
        if export.tensor.has_foreign_owner() && unsafe { ffi::Py_IsInitialized() } != 0 {
            // The consumer may have released the GIL inside a call of ours, where PyO3 believes that it is held.
            // SAFETY: the two calls are paired.
            unsafe {
                let state = ffi::PyGILState_Ensure();
                Python::try_attach(|_| drop(export));
                ffi::PyGILState_Release(state);
            }
        }
    }

    let layout = tensor.layout();
    let (code, bits, lanes) =
        layout.dtype().to_dlpack().ok_or_else(|| PyBufferError::new_err("DLPack has no code for this dtype"))?;
    let (item, rank) = (layout.dtype().size() as isize, layout.shape().len());
    if layout.strides().iter().zip(layout.shape()).any(|(stride, size)| stride % item != 0 && *size > 1) {
        return Err(PyBufferError::new_err("DLPack cannot describe strides that are not whole elements"));
    }
    let dims = layout
        .shape()
        .iter()
        .map(|size| *size as i64)
        .chain(layout.strides().iter().map(|stride| (stride / item) as i64))
        .collect();
    let mut flags = DlpackFlags::empty();
    flags.set(DlpackFlags::READ_ONLY, tensor.is_read_only());
    flags.set(DlpackFlags::IS_COPIED, copied);
    let mut export = Box::<Export<M>>::new_uninit();
    let at = export.as_mut_ptr();
    // SAFETY: every field is written, and `dims` is pointed to only once it is in its final place.
    unsafe {
        (&raw mut (*at).dims).write(dims);
        let shape = (*at).dims.as_mut_ptr();
        let description = DLTensor {
            data: tensor.data_ptr().cast(),
            device: device_of(tensor.device()),
            ndim: rank as i32,
            dtype: DLDataType { code: DLDataTypeCode(code), bits, lanes },
            shape,
            strides: shape.add(rank),
            byte_offset: 0,
        };
        (&raw mut (*at).managed).write(M::new(description, flags, delete::<M>));
        (&raw mut (*at).tensor).write(tensor);
        Ok(Box::into_raw(export.assume_init()).cast())
    }
}

/// Puts `managed` in a capsule that deletes it, unless a consumer takes it over by renaming the capsule.
///
/// # Safety
/// The caller must own `managed`.
pub unsafe fn into_capsule<M: Managed>(py: Python<'_>, managed: *mut M) -> PyResult<Bound<'_, PyAny>> {
    unsafe extern "C" fn destroy<M: Managed>(capsule: *mut ffi::PyObject) {
        // SAFETY: under its first name, the capsule still owns the pointer.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) == 1 {
                let managed = ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast::<M>();
                (*managed).deleter().inspect(|delete| delete(managed));
            }
        }
    }

    // SAFETY: the name is static.
    unsafe {
        Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(managed.cast(), M::NAME.as_ptr(), Some(destroy::<M>)))
    }
}

/// Takes over the tensor in a capsule of either kind. After an error, the capsule is still unused.
pub fn import(capsule: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    fn of_kind<M: Managed>(capsule: &Bound<'_, PyAny>) -> Option<PyResult<Tensor>> {
        // SAFETY: a valid capsule of this name holds an `M`, and renaming it makes that ours.
        (unsafe { ffi::PyCapsule_IsValid(capsule.as_ptr(), M::NAME.as_ptr()) } == 1).then(|| unsafe {
            let managed = ffi::PyCapsule_GetPointer(capsule.as_ptr(), M::NAME.as_ptr()).cast::<M>();
            let (description, read_only) = (*managed).contents()?;
            read(capsule.py(), description, None)?;
            ffi::PyCapsule_SetName(capsule.as_ptr(), M::USED.as_ptr());
            // In a capsule of our own, so that the deleter runs under the GIL.
            let owner = into_capsule(capsule.py(), managed)?;
            Ok(read(capsule.py(), description, keep_alive(&owner))?.read_only_if(read_only))
        })
    }

    let imported = of_kind::<DLManagedTensorVersioned>(capsule).or_else(|| of_kind::<DLManagedTensor>(capsule));
    imported.unwrap_or_else(|| Err(PyTypeError::new_err(format!("expected an unused DLPack capsule, not {capsule:?}"))))
}

/// Checks a description and wraps what it describes.
///
/// # Safety
/// Its pointers must be null or as DLPack specifies, and the memory valid as for [`Tensor::from_raw`].
#[inline]
pub unsafe fn read(py: Python<'_>, description: &DLTensor, owner: Owner) -> PyResult<Tensor> {
    let bad = |field: &str, value: &dyn std::fmt::Debug| {
        PyValueError::new_err(format!("the DLPack field '{field}' cannot be {value:?}"))
    };
    let DLTensor { data, device, ndim, dtype: DLDataType { code, bits, lanes }, shape, strides, byte_offset } =
        *description;
    let dtype = DType::from_dlpack(code.0, bits, lanes).ok_or_else(|| {
        PyTypeError::new_err(format!(
            "the DLPack field 'dtype' has an unknown type: code {}, {bits} bits, {lanes} lanes",
            code.0
        ))
    })?;
    let device = match (device.device_type, u32::try_from(device.device_id)) {
        (DLDeviceType::CPU | DLDeviceType::CUDAHOST, _) => Device::Cpu,
        (DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED, Ok(index)) => Device::Cuda(index),
        _ => return Err(bad("device", &(device.device_type.0, device.device_id))),
    };
    if !(0..=MAX_RANK).contains(&ndim) {
        return Err(bad("ndim", &ndim));
    }
    let dims = |values: *mut i64| match ndim {
        0 => Some(&[][..]),
        _ if values.is_null() => None,
        // SAFETY: a pointer that is not null has `ndim` elements.
        _ => Some(unsafe { std::slice::from_raw_parts(values, ndim as usize) }),
    };
    let sizes = dims(shape).ok_or_else(|| bad("shape", &shape))?;
    let sizes: SmallVec<[usize; 4]> =
        sizes.iter().map(|size| usize::try_from(*size)).collect::<Result<_, _>>().map_err(|_| bad("shape", &sizes))?;
    let layout = match dims(strides) {
        None => Layout::contiguous(dtype, &sizes),
        Some(strides) => {
            let bytes: Option<SmallVec<[isize; 4]>> =
                strides.iter().map(|stride| (*stride as isize).checked_mul(dtype.size() as isize)).collect();
            Layout::new(dtype, &sizes, &bytes.ok_or_else(|| bad("strides", &strides))?)
        }
    }
    .or_raise(py)?;
    if (data as u64).checked_add(byte_offset).is_none() {
        return Err(bad("byte_offset", &byte_offset));
    }
    if data.is_null() && layout.nbytes() > 0 {
        return Err(bad("data", &data));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { Tensor::from_raw(data.cast::<u8>().wrapping_add(byte_offset as usize), layout, device, owner) })
}
