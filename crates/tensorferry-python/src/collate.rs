//! Stacking samples straight into the arena.

use pyo3::prelude::*;
use tensorferry::{DType, Device, Group, Wait};

use crate::libraries::numpy;
use crate::libraries::torch::Torch;
use crate::queue::Queue;
use crate::runtime::blocking;
use crate::tensor::Tensor;

/// Where batches are made: in the arena that a queue uses or else this process's, and pinned for a GPU or not.
#[pyclass(frozen, module = "tensorferry._native")]
pub struct Collator {
    group: Option<Group>,
    gpu: Option<u32>,
}

impl Collator {
    fn group(&self, wait: &Wait<'_>) -> tensorferry::Result<Group> {
        self.group.clone().map_or_else(|| Group::home(wait), Ok)
    }
}

#[pymethods]
impl Collator {
    #[new]
    fn new(queue: Option<&Queue>, gpu: Option<u32>) -> PyResult<Self> {
        Ok(Self { group: queue.map(Queue::open).transpose()?.map(|queue| queue.group().clone()), gpu })
    }

    /// Stacks host arrays of one dtype and shape, row-major. It returns None for any other samples,
    /// and for those that are not row-major themselves unless `any_order` is set.
    fn stack(&self, py: Python<'_>, samples: Vec<Bound<'_, PyAny>>, any_order: bool) -> PyResult<Option<Tensor>> {
        let (torch, mut storages) = (Torch::get(py)?, Vec::new());
        let mut tensors: Vec<tensorferry::Tensor> = Vec::with_capacity(samples.len());
        for sample in &samples {
            let tensor = if let Some(torch) = torch.filter(|torch| torch.is_tensor(sample)) {
                let (tensor, storage) = torch.read(sample, false)?.unzip();
                storages.push(storage);
                tensor
            } else if numpy::is_array(sample)? {
                // SAFETY: it is an array, and `samples` keeps it alive.
                unsafe { numpy::borrow(sample) }?.map(|(tensor, _)| tensor)
            } else {
                None
            };
            let fits = |tensor: &tensorferry::Tensor| {
                let (layout, first) = (tensor.layout(), tensors.first().unwrap_or(tensor).layout());
                let is_plain = tensor.device() == Device::Cpu
                    && layout.dtype().name().is_some()
                    && (any_order || layout.is_contiguous());
                is_plain && layout.dtype() == first.dtype() && layout.shape() == first.shape()
            };
            let Some(tensor) = tensor.filter(fits) else { return Ok(None) };
            tensors.push(tensor);
        }
        blocking(py, |wait| {
            let batch = tensorferry::Tensor::stack(&tensors, || self.group(wait), wait)?;
            // If the driver refuses, the batch stays unpinned.
            let _ = self.gpu.map(|gpu| batch.pin(gpu, &wait.unlimited()));
            Ok(Some(batch.into()))
        })
    }

    /// Unwritten bytes, for collation code that fills its own output.
    fn scratch(&self, py: Python<'_>, len: usize) -> PyResult<Tensor> {
        blocking(py, |wait| tensorferry::Tensor::scratch(&self.group(wait)?, DType::UInt8, &[len], Device::Cpu, wait))
            .map(Tensor::from)
    }
}
