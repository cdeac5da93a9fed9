//! Stacking samples straight into the arena.

use pyo3::prelude::*;
use pyo3::types::{PyInt, PyList};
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

/// A host array of a named dtype, which the caller keeps alive. Unless `any_order` is set, it is row-major.
#[inline]
fn borrow(torch: Option<&Torch>, array: &Bound<'_, PyAny>, any_order: bool) -> PyResult<Option<tensorferry::Tensor>> {
    let tensor = if let Some(torch) = torch.filter(|torch| torch.is_tensor(array)) {
        torch.borrow(array, |_| None)?
    } else if numpy::is_array(array)? {
        // SAFETY: it is an array, and the caller keeps it alive.
        unsafe { numpy::borrow(array) }?.map(|(tensor, _)| tensor)
    } else {
        None
    };
    Ok(tensor.filter(|tensor| {
        tensor.device() == Device::Cpu
            && tensor.layout().dtype().name().is_some()
            && (any_order || tensor.layout().is_contiguous())
    }))
}

impl Collator {
    fn group(&self, wait: &Wait<'_>) -> tensorferry::Result<Group> {
        self.group.clone().map_or_else(|| Group::home(wait), Ok)
    }

    fn join(&self, py: Python<'_>, samples: &[tensorferry::Tensor]) -> PyResult<Tensor> {
        blocking(py, |wait| {
            // Only a worker's collator has a queue, and the other workers need the other cores.
            let batch = tensorferry::Tensor::stack_with(samples, self.group.is_none(), || self.group(wait), wait)?;
            // If the driver refuses, the batch stays unpinned.
            let _ = self.gpu.map(|gpu| batch.pin(gpu, &wait.unlimited()));
            Ok(batch.into())
        })
    }
}

#[pymethods]
impl Collator {
    #[new]
    fn new(queue: Option<&Queue>, gpu: Option<u32>) -> PyResult<Self> {
        Ok(Self { group: queue.map(Queue::open).transpose()?.map(|queue| queue.group().clone()), gpu })
    }

    #[getter]
    fn pins(&self) -> bool {
        self.gpu.is_some()
    }

    /// Stacks host arrays of one dtype and shape, row-major. It returns None for any other samples,
    /// and for those that are not row-major themselves unless `any_order` is set.
    fn stack(&self, py: Python<'_>, samples: Vec<Bound<'_, PyAny>>, any_order: bool) -> PyResult<Option<Tensor>> {
        let (torch, mut tensors) = (Torch::get(py)?, Vec::<tensorferry::Tensor>::with_capacity(samples.len()));
        for sample in &samples {
            let fits = |tensor: &tensorferry::Tensor| {
                let (layout, first) = (tensor.layout(), tensors.first().unwrap_or(tensor).layout());
                layout.dtype() == first.dtype() && layout.shape() == first.shape()
            };
            let Some(tensor) = borrow(torch, sample, any_order)?.filter(fits) else { return Ok(None) };
            tensors.push(tensor);
        }
        self.join(py, &tensors).map(Some)
    }

    /// What `stack` makes of `[array[index] for index in indices]`, without making those rows.
    /// It returns None unless the array is row-major, and the indices are a list of ints, from zero and in range.
    fn take(&self, array: &Bound<'_, PyAny>, indices: &Bound<'_, PyAny>) -> PyResult<Option<Tensor>> {
        let is_plain = |index: &Bound<'_, PyAny>| index.is_exact_instance_of::<PyInt>();
        let indices =
            indices.cast_exact::<PyList>().ok().filter(|indices| indices.iter().all(|index| is_plain(&index)));
        let (py, indices) =
            (array.py(), indices.and_then(|indices| indices.extract::<Vec<usize>>().ok()).unwrap_or_default());
        let Some(array) = borrow(Torch::get(py)?, array, false)?.filter(|_| !indices.is_empty()) else {
            return Ok(None);
        };
        let rows: Option<Vec<_>> = indices.into_iter().map(|index| array.row(index)).collect();
        rows.map(|rows| self.join(py, &rows)).transpose()
    }

    /// Unwritten bytes, for collation code that fills its own output.
    fn scratch(&self, py: Python<'_>, len: usize) -> PyResult<Tensor> {
        blocking(py, |wait| tensorferry::Tensor::scratch(&self.group(wait)?, DType::UInt8, &[len], Device::Cpu, wait))
            .map(Tensor::from)
    }
}
