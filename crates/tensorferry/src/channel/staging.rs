//! The staged transport: CUDA tensors that travel through the host, with no shared GPU memory and no stream writes.
//!
//! The tensors of one message and one stream form a shipment. `put` packs them into private GPU
//! memory, on the caller's stream and without waiting. The [courier](super::courier) then brings
//! that to a host block, and sets the shipment's fence.
//!
//! The fence's block also has a manifest: the GPU's UUID, and each tensor's size. From it a consumer
//! makes room on its GPU before it takes the message, so that a failure leaves the message queued.

use std::sync::Arc;

use super::courier;
use super::wire::{MALFORMED, Reader};
use crate::arena::{Group, Hold, PrivateBlock, SendFence};
use crate::cuda::{Event, Gpu, Stream};
use crate::shared::{Fence, Space, UNIT};
use crate::tensor::{Batch, DType, Device, Direction, Layout, Piece, Tensor, relay};
use crate::{Result, Wait};

/// Tensors that are about to be staged, each with its packed layout.
pub(super) struct Shipment {
    pub gpu: &'static Gpu,
    pub stream: Stream,
    pub tensors: Vec<(Tensor, Layout)>,
}

/// Where tensors of these sizes lie in a shipment, each with its size.
fn spread(sizes: impl Iterator<Item = usize>) -> impl Iterator<Item = (usize, usize)> {
    sizes.scan(0usize, |end, len| {
        Some((std::mem::replace(end, end.saturating_add(len.div_ceil(UNIT).saturating_mul(UNIT))), len))
    })
}

impl Shipment {
    /// Queues the snapshots. Returns the blocks that the message must carry: the fence, and the one on the host.
    pub fn launch(self, group: &Group, wait: &Wait<'_>) -> Result<[Arc<Hold>; 2]> {
        let Self { gpu, stream, tensors } = self;
        let sizes: Vec<_> = tensors.iter().map(|(_, packed)| packed.nbytes()).collect();
        let len = spread(sizes.iter().copied()).last().map_or(0, |(offset, len)| offset.saturating_add(len));
        let manifest = [&gpu.uuid[..], bytemuck::bytes_of(&sizes.len()), bytemuck::cast_slice(&sizes)].concat();
        let (host, scratch) = (group.allocate(Space::HOST, len, wait)?, PrivateBlock::new(group, gpu, len, wait)?);
        let fence = SendFence::with_manifest(group, gpu, stream, &manifest, wait)?;
        let (warm, (hold, span)) = (host.warm, host.into_parts());
        let blocks = [fence.hold.clone(), Arc::new(hold)];
        let mut batch = Batch::default();
        for ((source, packed), (offset, _)) in tensors.iter().zip(spread(sizes.into_iter())) {
            batch.add(source, packed, scratch.address + offset, 0);
        }
        let packed = wait.detached(|| {
            let bound = gpu.bind()?;
            bound.own_stream()?;
            // SAFETY: the scratch block has room for all. Both sides are kept until the stream is done with them.
            let queued = unsafe { batch.enqueue(&bound, stream) };
            queued.and_then(|()| Event::record(gpu, stream)).inspect_err(|_| drop(bound.synchronise(stream)))
        })?;
        let job =
            courier::Job { packed, scratch, len, host: (blocks[1].clone(), span.address, warm), fence: fence.clone() };
        courier::dispatch(job)?;
        fence.keep(Box::new(tensors), wait)?;
        Ok(blocks)
    }
}

/// Room on a consumer's GPU for the tensors of a shipment.
pub(super) struct Landing {
    gpu: &'static Gpu,
    rooms: Vec<Tensor>,
}

impl Landing {
    /// Makes room for the shipment behind `fence`, on `wanted` or else on the GPU that it came from.
    pub fn prepare(fence: &Hold, wanted: Option<&'static Gpu>, wait: &Wait<'_>) -> Result<Self> {
        let span = fence.span(wait)?;
        // SAFETY: the block is held and mapped, and what follows the fence was written before the message was queued.
        let manifest = unsafe {
            std::slice::from_raw_parts((span.address + size_of::<Fence>()) as *const u8, span.len - size_of::<Fence>())
        };
        let mut manifest = Reader(manifest);
        let uuid = manifest.value()?;
        // The sender's GPU must be visible even if another is wanted, as it must for shared memory.
        let gpu = wanted.unwrap_or(wait.detached(|| Gpu::by_uuid(uuid))?);
        wait.detached(|| gpu.bind()?.own_stream())?;
        let rooms = (0..manifest.value::<usize>()?).map(|_| {
            let bytes = Layout::contiguous(DType::UInt8, &[manifest.value()?]).map_err(|_| MALFORMED)?;
            Ok(Tensor::allocate(&fence.group, bytes, Device::Cuda(gpu.index), wait)?.0)
        });
        Ok(Self { gpu, rooms: rooms.collect::<Result<_>>()? })
    }

    /// Fills the rooms from the shipment's block on the host, and returns them in order.
    pub fn fill(self, host: &Hold, wait: &Wait<'_>) -> Result<std::vec::IntoIter<Tensor>> {
        let places = spread(self.rooms.iter().map(|room| room.layout().nbytes())).zip(&self.rooms);
        let pieces: Vec<_> =
            places.map(|((offset, len), room)| Piece { offset, on_gpu: room.data_ptr() as usize, len }).collect();
        let span = (host.space() == Space::HOST).then(|| host.span(wait)).transpose()?;
        let span = span
            .filter(|span| pieces.iter().all(|piece| piece.offset.saturating_add(piece.len) <= span.len))
            .ok_or(MALFORMED)?;
        // SAFETY: the pieces lie in the block, and the rooms are new.
        wait.detached(|| unsafe { relay(self.gpu, span.address, &pieces, Direction::ToGpu) })?;
        Ok(self.rooms.into_iter())
    }
}
