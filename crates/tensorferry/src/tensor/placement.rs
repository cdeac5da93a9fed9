//! Which GPU a tensor is used from, and in the order of which stream.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use super::{Device, Tensor};
use crate::arena::{Group, pool};
use crate::cuda::{Event, Gpu, Stream};
use crate::{Result, Wait};

impl Tensor {
    /// The first and the last byte, unless it is empty.
    fn ends(&self) -> impl Iterator<Item = usize> {
        let bytes = self.bytes();
        [bytes.start, bytes.end.wrapping_sub(1)].into_iter().filter(move |_| !bytes.is_empty())
    }

    /// Checks that foreign memory is on a GPU, and returns the one that the pointer names. It creates no context.
    /// An empty tensor has no pointer to ask about.
    pub fn locate(&self, wait: &Wait<'_>) -> Result<Option<Device>> {
        let owners: Vec<_> = wait.detached(|| self.ends().map(Gpu::owning).collect::<Result<_>>())?;
        Ok(owners.first().map(|gpu| Device::Cuda(gpu.index)))
    }

    /// Takes foreign memory to be on `device`, which must be its own or be known to have access.
    pub fn assume_on(mut self, device: Device, wait: &Wait<'_>) -> Result<Self> {
        if let (Some(gpu), Some(block)) = (device.gpu(wait)?, self.block().filter(|block| block.span.gpu.is_some())) {
            block.hold().open_to(gpu)?;
        }
        self.device = device;
        Ok(self)
    }

    /// The same memory as a tensor of `device`, if that device can reach it. When it is another GPU,
    /// this first waits for the tensor's stream.
    pub fn alias_on(&self, device: Device, wait: &Wait<'_>) -> Result<Option<Self>> {
        let (Some(gpu), Device::Cuda(_), true) = (device.gpu(wait)?, self.device, device != self.device) else {
            return Ok((device == self.device).then(|| self.clone()));
        };
        let can_reach = match self.block().and_then(|block| block.span.gpu) {
            Some(owner) => gpu.can_reach(Gpu::by_index(owner)?),
            None => {
                wait.detached(|| self.ends().try_fold(true, |can, address| Result::Ok(can && gpu.can_use(address)?)))?
            }
        };
        if !can_reach {
            return Ok(None);
        }
        self.synchronise(wait)?;
        let mut alias = self.clone().on_stream(Stream::default());
        alias.ready = None;
        alias.assume_on(device, wait).map(Some)
    }

    /// A tensor from [`Queue::get_on`](crate::Queue::get_on), on `device`. A shared one stays shared if `device` can
    /// reach it; any other that lies elsewhere is copied.
    pub fn deliver(self, device: Device, group: &Group, wait: &Wait<'_>) -> Result<Self> {
        if self.device == device && (self.lies_on() == device || self.is_shared()) {
            return Ok(self);
        }
        self.on_own_stream(wait)?.copy_to(device, group, wait)
    }

    /// Where its memory is, which may be a peer of the GPU that it is used from.
    pub(crate) fn lies_on(&self) -> Device {
        self.block().and_then(|block| block.span.gpu).map_or(self.device, Device::Cuda)
    }

    /// This tensor, whose contents are complete, on a stream that waits for none of the caller's work.
    pub(crate) fn on_own_stream(self, wait: &Wait<'_>) -> Result<Self> {
        let stream = self.device.gpu(wait)?.map(|gpu| gpu.bind()?.own_stream()).transpose()?;
        Ok(self.on_stream(stream.unwrap_or_default()))
    }

    /// Remembers what is queued on its stream, so that whichever stream uses it later can wait for that.
    pub fn mark_ready(mut self, wait: &Wait<'_>) -> Result<Self> {
        self.order_before(self.stream(), wait)?;
        self.ready =
            self.device.gpu(wait)?.map(|gpu| Event::record(gpu, self.stream())).transpose()?.flatten().map(Arc::new);
        Ok(self)
    }

    /// Has `consumer` wait for the work that its contents depend on.
    pub fn order_before(&self, consumer: Stream, wait: &Wait<'_>) -> Result<()> {
        let Some(gpu) = self.device.gpu(wait)? else { return Ok(()) };
        let queued = if consumer == self.stream() { None } else { Event::record(gpu, self.stream())? };
        self.ready.as_deref().into_iter().chain(&queued).try_for_each(|event| event.hold_back(consumer))
    }

    /// Waits for the work that its contents depend on. A GPU with no context has none.
    pub fn synchronise(&self, wait: &Wait<'_>) -> Result<()> {
        let Some(gpu) = self.device.gpu(wait)?.filter(|gpu| gpu.is_active()) else { return Ok(()) };
        self.order_before(self.stream(), wait)?;
        wait.detached(|| {
            let bound = gpu.bind()?;
            bound.refuse_capture(self.stream()).and_then(|()| bound.synchronise(self.stream()))
        })
    }

    /// This tensor as a shared one, if `storage`, the bytes that it is a view of, lies in the [`pool`].
    /// `owner` must keep those bytes from being reused, and is kept until every process is done with them.
    pub fn lent(self, storage: Range<usize>, owner: Box<dyn Any + Send>, wait: &Wait<'_>) -> Result<Self> {
        let Some(block) = pool::lend(storage, owner, wait)?.filter(|_| self.layout().nbytes() > 0) else {
            return Ok(self);
        };
        let offset = (self.data_ptr() as usize).wrapping_sub(block.span.address);
        Ok(Self::in_block(block, offset, self.layout().clone())?.on_stream(self.stream()))
    }
}
