//! Copying tensors into the arena.

use super::caches::prefetch;
use super::copy::{fault_in, threads_for};
use super::{Batch, Device, Direction, Layout, Piece, Plan, Tensor, relay};
use crate::arena::Group;
use crate::{Error, Result, Wait};

/// A snapshot of up to this many bytes is cheaper to copy twice than to give a block.
pub(crate) const SMALL: usize = 8 << 10;
/// A copy of this many bytes takes long enough for other threads to make use of the time.
const LONG: usize = 256 << 10;

impl Tensor {
    /// A tensor with these contents that is shared on purpose: this one if it lies in an arena
    /// already, or else a copy in `group`'s.
    pub fn share(&self, group: &Group, wait: &Wait<'_>) -> Result<Self> {
        if let (Device::Cuda(index), false) = (self.device(), self.is_in_arena()) {
            group.require_sharing(index, wait)?;
        }
        let shared = if self.is_in_arena() { self.clone() } else { self.copy_to(self.device(), group, wait)? };
        shared.block().inspect(|block| block.share());
        Ok(shared)
    }

    /// A packed copy on `device`, in `group`'s arena unless that GPU's memory is not shared. It is complete when the call returns.
    pub fn copy_to(&self, device: Device, group: &Group, wait: &Wait<'_>) -> Result<Self> {
        let (packed, source, target) = (self.layout().packed(), self.device().gpu(wait)?, device.gpu(wait)?);
        if device != self.device() {
            if let (Some(gpu), Some(alias)) = (target, self.alias_on(device, wait)?) {
                return alias.on_stream(gpu.bind()?.own_stream()?).copy_to(device, group, wait);
            }
            // The driver copies contiguous bytes, and only between the host and a GPU.
            let stop =
                if packed != *self.layout() { Some(self.device()) } else { source.and(target).map(|_| Device::Cpu) };
            if let Some(stop) = stop {
                return self.copy_to(stop, group, wait)?.copy_to(device, group, wait);
            }
        }
        let (copy, warm) = Self::allocate(group, packed, device, wait)?;
        if let Some(gpu) = source.xor(target).filter(|_| copy.layout().nbytes() >= LONG)
            && group.shares(gpu)?
        {
            [self, &copy].into_iter().try_for_each(|side| side.pin(gpu.index, wait))?;
        }
        copy.fill(self, warm, wait)?;
        Ok(copy)
    }

    /// Writes `source` into this tensor, which has its packed layout and which no queued work uses. It is
    /// complete when the call returns. Between the host and a GPU, `source` must be packed itself.
    pub(crate) fn assign(&self, source: &Self, wait: &Wait<'_>) -> Result<()> {
        self.fill(source, 0, wait)
    }

    /// As [`Self::assign`], where the first `warm` bytes have pages.
    fn fill(&self, source: &Self, warm: usize, wait: &Wait<'_>) -> Result<()> {
        let (to, len, gpus) =
            (self.data_ptr() as usize, self.layout().nbytes(), [source.device().gpu(wait)?, self.device().gpu(wait)?]);
        assert!(
            source.layout().packed() == *self.layout()
                && (source.device() == self.device() || source.layout() == self.layout())
        );
        let is_pinned = |side: &Self| side.block().is_some_and(|block| block.hold().is_pinned());
        let mut batch = Batch::default();
        batch.add(source, self.layout(), to, warm);
        let (gpu, host, on_gpu, direction) = match gpus {
            [None, None] => {
                // SAFETY: this tensor has the packed size.
                unsafe { batch.execute(wait) };
                return Ok(());
            }
            [Some(gpu), None] if len >= LONG && !is_pinned(self) => (gpu, self, source, Direction::ToHost { warm }),
            [None, Some(gpu)] if len >= LONG && !is_pinned(source) => (gpu, source, self, Direction::ToGpu),
            [Some(gpu), _] | [None, Some(gpu)] => {
                source.order_before(source.stream(), wait)?;
                let stream =
                    if gpus[0].is_some() { source.stream() } else { wait.detached(|| gpu.bind()?.own_stream())? };
                // SAFETY: likewise.
                return unsafe { batch.run_on(gpu, stream, wait) };
            }
        };
        source.synchronise(wait)?;
        let piece = Piece { offset: 0, on_gpu: on_gpu.data_ptr() as usize, len };
        // SAFETY: both sides are packed and have this size, and the source's work has finished.
        wait.detached(|| unsafe { relay(gpu, host.data_ptr() as usize, &[piece], direction) })
    }

    /// A view of this host tensor in the arena whose writes stay in this process, and which costs
    /// memory only for the pages written. Nobody may write to the original from then on.
    pub fn copy_on_write(&self, wait: &Wait<'_>) -> Result<Self> {
        let block = self.block().filter(|_| self.device() == Device::Cpu);
        let block = block.ok_or_else(|| Error::Invalid(format!("{self:?} is not in shared host memory")))?;
        let (mapping, address) = block.hold().map_privately(wait)?;
        let data = (address + (self.data_ptr() as usize - block.span.address)) as *mut u8;
        // SAFETY: the mapping covers the block, and the block's hold keeps the pages that are not copied yet.
        Ok(unsafe {
            Self::from_raw(data, self.layout().clone(), Device::Cpu, Some(std::sync::Arc::new((mapping, block))))
        })
    }

    /// A view of this GPU tensor in the arena through which a write faults.
    pub(crate) fn write_protected(&self, wait: &Wait<'_>) -> Result<Self> {
        let found = self.block().zip(self.lies_on().gpu(wait)?);
        let (block, gpu) = found.ok_or_else(|| Error::Invalid(format!("{self:?} is not in shared GPU memory")))?;
        let data = block.hold().map_read_only(gpu, wait)? + (self.data_ptr() as usize - block.span.address);
        block.was_lent.store(true, std::sync::atomic::Ordering::SeqCst);
        // SAFETY: the mapping lasts as long as the block, which is parked when it is dropped.
        Ok(unsafe { Self::from_raw(data as *mut u8, self.layout().clone(), self.lies_on(), Some(block)) }
            .read_only_if(true))
    }

    /// Joins host tensors of one type and shape along a new first dimension, writing each once.
    /// The row-major result lies in the arena of `group()`, unless it is small enough to travel inside a message.
    pub fn stack(samples: &[Self], group: impl FnOnce() -> Result<Group>, wait: &Wait<'_>) -> Result<Self> {
        Self::stack_with(samples, false, group, wait)
    }

    /// As [`Self::stack`]. With `has_idle_cores`, a large batch is written by several threads.
    pub fn stack_with(
        samples: &[Self],
        has_idle_cores: bool,
        group: impl FnOnce() -> Result<Group>,
        wait: &Wait<'_>,
    ) -> Result<Self> {
        let first = samples.first().ok_or_else(|| Error::Invalid("cannot stack no tensors".into()))?;
        let (dtype, shape) = (first.layout().dtype(), first.layout().shape());
        let differs = |sample: &Self| {
            sample.device() != Device::Cpu || sample.layout().dtype() != dtype || sample.layout().shape() != shape
        };
        if let Some(index) = samples.iter().position(differs) {
            return Err(Error::Invalid(format!(
                "can only stack host tensors of one type and shape, not {first:?} and {:?} (number {index})",
                samples[index]
            )));
        }
        let (row, layout) =
            (Layout::contiguous(dtype, shape)?, Layout::contiguous(dtype, &[&[samples.len()], shape].concat())?);
        let total = layout.nbytes();
        let (batch, warm) = if total <= SMALL {
            (Self::private(layout), 0)
        } else {
            Self::allocate(&group()?, layout, Device::Cpu, wait)?
        };
        let to = batch.data_ptr() as usize;
        if has_idle_cores && row.nbytes() > SMALL && threads_for(total) > 1 {
            let mut rows = Batch::default();
            for (sample, offset) in samples.iter().zip((0..).step_by(row.nbytes())) {
                rows.add(sample, &row, to + offset, warm.saturating_sub(offset));
            }
            // SAFETY: the batch has one row for each sample, and nobody else knows of it.
            unsafe { rows.execute(wait) };
            return Ok(batch);
        }
        // SAFETY: the batch has one row for each sample, and nobody else knows of it.
        detach_if_long(total, wait, || unsafe {
            fault_in(to, total, warm);
            for (index, sample) in samples.iter().enumerate() {
                samples.get(index + 1).inspect(|next| prefetch(next.data_ptr(), row.nbytes()));
                Plan::new(sample.layout(), &row)
                    .part_of(total)
                    .execute(to + index * row.nbytes(), sample.data_ptr() as usize);
            }
        });
        Ok(batch)
    }
}

pub(super) fn detach_if_long(bytes: usize, wait: &Wait<'_>, copy: impl FnOnce() + Send) {
    if bytes < LONG { copy() } else { wait.detached(copy) }
}
