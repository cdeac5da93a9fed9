//! PyTorch tensors, through DLPack's C exchange table.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use dlpark::ffi::{DLDeviceType, DLManagedTensorVersioned, DLPackExchangeAPI, DLTensor};
use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::{ffi, intern};
use tensorferry::{DType, Device, Layout, Tensor, cuda::Stream, pool};

use crate::dlpack;
use crate::errors::OrRaise;
use crate::runtime::{Owner, blocking, hook, keep_alive, uncollected};

pub struct Torch {
    class: Py<PyAny>,
    exchange: Exchange,
    untyped_storage: Py<PyAny>,
    /// Methods of a tensor that are true when its bytes are not the whole story.
    is_neg: Py<PyAny>,
    is_conj: Py<PyAny>,
    has_names: Option<Py<PyAny>>,
    /// PyTorch's dtype for each of ours. Others, such as `int4`, are described to us as one of these.
    dtypes: Vec<(DType, Py<PyAny>)>,
    /// Tells whether a storage is in PyTorch's own shared memory.
    is_shared_by_torch: Py<PyAny>,
    /// Tells whether a tensor's methods run Python code, as they do under `torch.set_default_device`.
    is_intercepted: Py<PyAny>,
}

struct Exchange(&'static DLPackExchangeAPI);

// SAFETY: the table is constant, and lives as long as the process.
unsafe impl Send for Exchange {}
// SAFETY: likewise.
unsafe impl Sync for Exchange {}

static TORCH: OnceLock<Torch> = OnceLock::new();

impl Torch {
    /// PyTorch, if someone has imported it.
    #[inline]
    pub fn get(py: Python<'_>) -> PyResult<Option<&'static Self>> {
        super::when_imported(&TORCH, intern!(py, "torch"), "Tensor", Self::new)
    }

    #[inline]
    pub fn import(py: Python<'_>) -> PyResult<&'static Self> {
        if TORCH.get().is_none() {
            py.import("torch")?;
        }
        Self::get(py)?.ok_or_else(|| PyRuntimeError::new_err("the module 'torch' has no Tensor"))
    }

    fn new(class: Bound<'_, PyAny>) -> PyResult<Self> {
        let seams = hook!(class.py(), "tensorferry._libraries.torch_seams", "for_native_code")?;
        let (capsule, is_shared_by_torch): (Bound<'_, PyAny>, _) = seams.call0()?.extract()?;
        // SAFETY: a capsule of this name holds the table.
        let table = unsafe {
            ffi::PyCapsule_GetPointer(capsule.as_ptr(), c"dlpack_exchange_api".as_ptr())
                .cast::<DLPackExchangeAPI>()
                .as_ref()
        };
        let table = table.ok_or_else(|| PyErr::fetch(class.py()))?;
        if table.header.version.major != 1 {
            return Err(PyRuntimeError::new_err(format!(
                "this PyTorch speaks DLPack {}, and tensorferry DLPack 1",
                table.header.version.major
            )));
        }
        let torch = class.py().import("torch")?;
        let dtypes = DType::NAMED
            .iter()
            .filter_map(|dtype| Some((*dtype, torch.getattr(dtype.name()?).ok()?.unbind())))
            .collect();
        let method = |name: &str| class.getattr(name).map(Bound::unbind);
        let (is_neg, is_conj, has_names) = (method("is_neg")?, method("is_conj")?, method("has_names").ok());
        Ok(Self {
            untyped_storage: method("untyped_storage")?,
            class: class.unbind(),
            exchange: Exchange(table),
            is_neg,
            is_conj,
            has_names,
            dtypes,
            is_shared_by_torch,
            is_intercepted: torch.getattr("overrides")?.getattr("has_torch_function_unary")?.unbind(),
        })
    }

    /// Whether `object` is exactly a `torch.Tensor`.
    #[inline]
    pub fn is_tensor(&self, object: &Bound<'_, PyAny>) -> bool {
        object.get_type_ptr() == self.class.as_ptr().cast()
    }

    /// The memory of a tensor whose values are its bytes; otherwise nothing.
    /// Unless `owner` gives one, the caller must keep the tensor's storage alive.
    #[inline]
    pub fn borrow(
        &self,
        object: &Bound<'_, PyAny>,
        owner: impl FnOnce(DLDeviceType) -> Owner,
    ) -> PyResult<Option<Tensor>> {
        let (py, mut description) = (object.py(), MaybeUninit::<DLTensor>::uninit());
        let describe = self.exchange.0.dltensor_from_py_object_no_sync.ok_or_else(missing)?;
        // SAFETY: the object is a tensor. PyTorch refuses those that DLPack cannot describe, such as sparse ones.
        if unsafe { describe(object.as_ptr().cast(), description.as_mut_ptr()) } != 0 {
            PyErr::take(py);
            return Ok(None);
        }
        // SAFETY: the call has filled it in, and the owner or the caller keeps the memory.
        let tensor = unsafe {
            dlpack::read(py, description.assume_init_ref(), owner(description.assume_init_ref().device.device_type))
        };
        let Ok(tensor) = tensor else { return Ok(None) };
        let (dtype, theirs) = (tensor.layout().dtype(), object.getattr(intern!(py, "dtype"))?);
        let has = |method: &Py<PyAny>| is_true_of(method, object);
        let is_complex = matches!(dtype, DType::Complex32 | DType::Complex64 | DType::Complex128);
        let is_irregular = !self.dtypes.iter().any(|pair| pair.0 == dtype && theirs.is(&pair.1))
            || object.getattr(intern!(py, "requires_grad"))?.is_truthy()?
            || has(&self.is_neg)?
            || (is_complex && has(&self.is_conj)?)
            || self.has_names.as_ref().map_or(Ok(false), has)?;
        Ok((!is_irregular).then_some(tensor))
    }

    /// As [`Self::borrow`], on the tensor's current stream. With it comes its storage, which on the host
    /// and without `keep` the caller must keep alive. The tensor would not do, as another thread can point it elsewhere.
    #[inline]
    pub fn read<'py>(&self, object: &Bound<'py, PyAny>, keep: bool) -> PyResult<Option<(Tensor, Bound<'py, PyAny>)>> {
        let Ok(storage) = call(&self.untyped_storage, object) else { return Ok(None) };
        let owner = |kind| if keep || kind == DLDeviceType::CUDA { keep_alive(&storage) } else { None };
        let Some(tensor) = self.borrow(object, owner)? else { return Ok(None) };
        Ok(Some((self.placed(tensor, &storage)?, storage)))
    }

    /// The bytes of a storage, which the result keeps alive, on the current stream.
    pub fn read_storage(&self, storage: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        let (py, bytes) = (storage.py(), addresses(storage)?);
        let device = storage.getattr(intern!(py, "device"))?;
        let device = match device.getattr(intern!(py, "type"))?.extract()? {
            "cpu" => Device::Cpu,
            "cuda" => Device::Cuda(device.getattr(intern!(py, "index"))?.extract()?),
            _ => return Err(PyTypeError::new_err(format!("cannot use a storage on {device}"))),
        };
        let layout = Layout::contiguous(DType::UInt8, &[bytes.len()]).or_raise(py)?;
        // SAFETY: the storage has these bytes, and is kept.
        self.placed(unsafe { Tensor::from_raw(bytes.start as *mut u8, layout, device, keep_alive(storage)) }, storage)
    }

    /// A GPU tensor over `storage` is put on the current stream, and in its block if it is from our pool.
    #[inline]
    fn placed(&self, tensor: Tensor, storage: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        let Device::Cuda(index) = tensor.device() else { return Ok(tensor) };
        let (py, tensor) = (storage.py(), tensor.on_stream(self.current_stream(storage.py(), index)?));
        if !pool::is_in_use() {
            return Ok(tensor);
        }
        let bytes = addresses(storage)?;
        blocking(py, |wait| tensor.lent(bytes, Box::new(keep_alive(storage)), wait))
    }

    /// As [`Self::read`], for a tensor that has nothing else to send: no attributes, and no memory of PyTorch's to share.
    #[inline]
    pub fn read_whole<'py>(&self, object: &Bound<'py, PyAny>) -> PyResult<Option<(Tensor, Bound<'py, PyAny>)>> {
        let py = object.py();
        let Some((tensor, storage)) = self.read(object, false)? else { return Ok(None) };
        let has_more = object.getattr(intern!(py, "__dict__"))?.is_truthy()?
            || (tensor.device() == Device::Cpu && is_true_of(&self.is_shared_by_torch, &storage)?);
        Ok((!has_more).then_some((tensor, storage)))
    }

    pub fn current_stream(&self, py: Python<'_>, index: u32) -> PyResult<Stream> {
        let (ask, mut stream) = (self.exchange.0.current_work_stream.ok_or_else(missing)?, std::ptr::null_mut());
        // SAFETY: the output is valid for a write, and PyTorch's streams are never destroyed.
        unsafe {
            if ask(DLDeviceType::CUDA, index as i32, &mut stream) == 0 {
                Ok(Stream::from_raw(stream as usize))
            } else {
                Err(PyErr::fetch(py))
            }
        }
    }

    /// A torch tensor over the memory of `tensor`, with a storage of exactly its size.
    #[inline]
    pub fn build<'py>(&self, py: Python<'py>, tensor: Tensor) -> PyResult<Bound<'py, PyAny>> {
        static HAS_CUDA: AtomicBool = AtomicBool::new(false);
        let is_on_gpu = tensor.device() != Device::Cpu;
        if is_on_gpu && !HAS_CUDA.load(Relaxed) {
            hook!(py, "torch.cuda", "init")?.call0()?;
            HAS_CUDA.store(true, Relaxed);
        }
        if self.dtypes.iter().all(|(dtype, _)| *dtype != tensor.layout().dtype())
            || tensor.layout().strides().iter().any(|stride| *stride < 0)
        {
            return Err(PyTypeError::new_err(format!("PyTorch cannot view {tensor:?}")));
        }
        let (is_shared, owner) =
            (tensor.is_shared(), (!is_on_gpu).then(|| crate::tensor::Tensor::from(tensor.clone())));
        let build = self.exchange.0.managed_tensor_to_py_object_no_sync.ok_or_else(missing)?;
        let (managed, mut object) = (dlpack::export::<DLManagedTensorVersioned>(tensor, false)?, std::ptr::null_mut());
        let storage = |object: &Bound<'py, PyAny>| call(&self.untyped_storage, object);
        // SAFETY: PyTorch takes over the description, and returns a new reference.
        let object = uncollected(py, || unsafe {
            let status = build(managed, &mut object);
            Bound::from_owned_ptr_or_err(py, if status == 0 { object.cast() } else { std::ptr::null_mut() })
        })?;
        // On the host, PyTorch's own sharing would point the storage elsewhere and release our memory, although
        // an earlier `.numpy()` may still read it. As an attribute, it lasts as long as the storage.
        if let Some(owner) = owner {
            let name = intern!(py, "_tensorferry_memory");
            let attach = || storage(&object)?.setattr(name, owner);
            if is_true_of(&self.is_intercepted, &object)? { attach() } else { uncollected(py, attach) }?;
        }
        if is_shared {
            hook!(py, "tensorferry._libraries.torch_memory", "mark_shared")?.call1((storage(&object)?,))?;
        }
        Ok(object)
    }
}

fn addresses(storage: &Bound<'_, PyAny>) -> PyResult<Range<usize>> {
    let start: usize = storage.call_method0(intern!(storage.py(), "data_ptr"))?.extract()?;
    Ok(start..start + storage.call_method0(intern!(storage.py(), "nbytes"))?.extract::<usize>()?)
}

/// Under the stable ABI, `call1` would build a tuple, which takes as long as these methods do.
#[inline]
fn call<'py>(method: &Py<PyAny>, object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: both objects are alive, the list ends in a null, and the result is a new reference.
    unsafe {
        let result =
            ffi::PyObject_CallFunctionObjArgs(method.as_ptr(), object.as_ptr(), std::ptr::null_mut::<ffi::PyObject>());
        Bound::from_owned_ptr_or_err(object.py(), result)
    }
}

#[inline]
fn is_true_of(method: &Py<PyAny>, object: &Bound<'_, PyAny>) -> PyResult<bool> {
    call(method, object)?.is_truthy()
}

fn missing() -> PyErr {
    PyRuntimeError::new_err("this PyTorch's DLPack exchange table is incomplete")
}
