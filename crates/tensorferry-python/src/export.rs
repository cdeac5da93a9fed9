//! Handing a tensor's memory to another library: in the right stream's order, or as a copy if it must be.

use dlpark::ffi::{DLDeviceType, DLManagedTensor, DLManagedTensorVersioned};
use pyo3::exceptions::{PyBufferError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use tensorferry::Device;
use tensorferry::cuda::Stream;

use crate::dlpack;
use crate::libraries::torch::Torch;
use crate::runtime::{blocking, hook, let_collector_run};
use crate::tensor::Tensor;

impl Tensor {
    /// Called before another library gets the memory: its arrays must then stay shared through `multiprocessing`.
    #[inline]
    pub fn prepare_export(&self, py: Python<'_>) -> PyResult<()> {
        if self.inner.is_shared() {
            hook!(py, "tensorferry._libraries", "alias_through_multiprocessing")?.call0()?;
        }
        Ok(())
    }

    /// The core's tensor, or a copy on `device`, for a consumer that uses it on `stream` or else on the current one.
    pub fn export(
        &self,
        py: Python<'_>,
        copy_on: Option<Device>,
        stream: Option<Stream>,
    ) -> PyResult<tensorferry::Tensor> {
        if let Some(device) = copy_on {
            return self.copy_to(py, device);
        }
        let tensor = self.on_current_stream(py)?;
        blocking(py, |wait| tensor.order_before(stream.unwrap_or(tensor.stream()), wait))?;
        self.prepare_export(py)?;
        Ok(tensor)
    }

    fn obstacle_for_torch(&self) -> Option<&'static str> {
        let (layout, item) = (self.inner.layout(), self.inner.layout().dtype().size().max(1));
        let is_regular = (self.inner.data_ptr() as usize).is_multiple_of(item)
            && layout.strides().iter().all(|stride| *stride >= 0 && stride % item as isize == 0);
        if self.inner.is_read_only() {
            Some("it is read-only")
        } else {
            (!is_regular).then_some("its strides are negative or it is unaligned")
        }
    }

    pub fn to_torch<'py>(&self, py: Python<'py>, copy: Option<bool>) -> PyResult<Bound<'py, PyAny>> {
        let layout = self.inner.layout();
        if layout.dtype().name().is_none() {
            return Err(PyTypeError::new_err(format!("PyTorch has no dtype {}", self.dtype(py))));
        }
        let must_copy = self.obstacle_for_torch().filter(|_| copy != Some(true));
        if let (Some(why), Some(false)) = (must_copy, copy) {
            return Err(PyValueError::new_err(format!(
                "PyTorch needs a copy of this tensor, as {why}, but copy=False"
            )));
        }
        let copy_on = (must_copy.is_some() || copy == Some(true)).then(|| self.inner.device());
        let_collector_run(py);
        Torch::import(py)?.build(py, self.export(py, copy_on, None)?)
    }

    /// `__dlpack__`.
    pub fn to_capsule<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let device = match dl_device.map(|(kind, index)| (DLDeviceType(kind), u32::try_from(index))) {
            None => self.inner.device(),
            Some((DLDeviceType::CPU, _)) => Device::Cpu,
            Some((DLDeviceType::CUDA, Ok(index))) => Device::Cuda(index),
            Some(_) => {
                return Err(PyBufferError::new_err(format!(
                    "dl_device must be a CPU or a CUDA GPU, not {dl_device:?}"
                )));
            }
        };
        let is_versioned = max_version.is_some_and(|(major, _)| major >= 1);
        let obstacle = match self.obstacle_for_torch() {
            _ if device != self.inner.device() => Some("it is on another device"),
            Some(why) if hook!(py, "tensorferry._tensor", "is_called_by_torch")?.call0()?.is_truthy()? => Some(why),
            _ => (self.inner.is_read_only() && !is_versioned)
                .then_some("it is read-only, which a legacy capsule cannot say"),
        };
        if let (Some(why), Some(false)) = (obstacle, copy) {
            return Err(PyBufferError::new_err(format!(
                "exporting this tensor needs a copy, as {why}, but copy=False"
            )));
        }
        let copied = obstacle.is_some() || copy == Some(true);
        let stream = match stream {
            // The consumer asks for no ordering.
            Some(-1) => None,
            Some(..-1) => return Err(PyValueError::new_err(format!("stream cannot be {stream:?}"))),
            // SAFETY: DLPack has the consumer pass a valid stream; with none, the legacy default one is meant.
            stream => Some(unsafe { Stream::from_raw(stream.unwrap_or(0) as usize) }),
        };
        let tensor = self.export(py, copied.then_some(device), stream)?;
        // SAFETY: each export is new.
        unsafe {
            if is_versioned {
                dlpack::into_capsule(py, dlpack::export::<DLManagedTensorVersioned>(tensor, copied)?)
            } else {
                dlpack::into_capsule(py, dlpack::export::<DLManagedTensor>(tensor, copied)?)
            }
        }
    }
}
