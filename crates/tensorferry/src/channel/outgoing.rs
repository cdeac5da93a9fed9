//! Turning items and a body into an envelope and the blocks that go with it.

use std::sync::Arc;

use smallvec::SmallVec;

use super::log::{MAX_RECORD, Record};
use super::snapshots::Snapshots;
use super::staging::Shipment;
use super::wire::{Bytes, Placement, Write, tag};
use super::{Item, Sending, ticket};
use crate::arena::{Block, Escort, Group, Hold, SendFence, Stub};
use crate::cuda::Gpu;
use crate::shared::{Id, MAX_CLAIMS, Space};
use crate::tensor::{Plan, SMALL, Tensor, copy_bytes};
use crate::testing::kill_point;
use crate::{Error, Result, Wait};

/// A message whose snapshots have been taken, ready to be queued.
pub(super) struct Outgoing<'a> {
    group: &'a Group,
    /// The envelope up to the body.
    head: Bytes,
    /// The end of that, if it is the elements of a small tensor that have not been copied yet.
    borrowed: &'a [u8],
    body: &'a [u8],
    on_host: Snapshots<'a>,
    spilled: bool,
    uses_gpu: bool,
    /// The shipments' blocks, the items' in order, then those that no item names, and a spilled envelope's last.
    claims: SmallVec<[Id; 4]>,
    /// What keeps the claimed blocks until the queue does.
    holds: Vec<Arc<dyn Send + Sync>>,
    /// Blocks that no item names.
    extras: Vec<Hold>,
    fences: Vec<(SendFence, Snapshots<'a>)>,
    shipments: Vec<Shipment>,
    escorts: Vec<Escort>,
}

impl<'a> Outgoing<'a> {
    #[inline]
    pub fn new(group: &'a Group, body: &'a [u8]) -> Self {
        let (head, on_host, claims, holds, extras, fences, shipments, escorts) = Default::default();
        let (borrowed, spilled, uses_gpu) = (&[][..], false, false);
        Self {
            group,
            head,
            borrowed,
            body,
            on_host,
            spilled,
            uses_gpu,
            claims,
            holds,
            extras,
            fences,
            shipments,
            escorts,
        }
    }

    /// Takes the snapshots of `items`, and holds their blocks.
    #[inline]
    pub fn load(&mut self, items: &'a [Item], sending: Sending, wait: &Wait<'_>) -> Result<()> {
        self.head.put(&u32::try_from(items.len()).map_err(|_| too_many_blocks())?.to_ne_bytes());
        self.head.put(&self.body.len().to_ne_bytes());
        for item in items {
            self.stop_borrowing();
            match item {
                Item::Tensor(tensor) => self.add_tensor(tensor, sending, wait)?,
                Item::Queue(queue) => {
                    self.refer_to(queue.hold(), wait)?;
                    self.head.push(tag::QUEUE);
                }
                Item::Handle(handle) => {
                    self.claim(Arc::new(self.group.attach(handle, None, wait)?));
                    self.head.push(tag::HANDLE);
                }
            }
            self.check_claims()?;
        }
        let is_inline = self.claims.is_empty() && self.extras.is_empty() && self.shipments.is_empty();
        if is_inline && self.fences.is_empty() && self.len() <= MAX_RECORD { Ok(()) } else { self.finish(wait) }
    }

    fn len(&self) -> usize {
        self.head.len() + self.borrowed.len() + self.body.len()
    }

    /// Copies what was to go straight from its tensor into the log, before anything else follows or the sender waits for room.
    #[inline]
    pub fn stop_borrowing(&mut self) {
        if !self.borrowed.is_empty() {
            self.head.put(std::mem::take(&mut self.borrowed));
        }
    }

    pub fn record(&self) -> Record<'_> {
        Record {
            parts: if self.spilled { [&[]; 3] } else { [&self.head, self.borrowed, self.body] },
            claims: &self.claims,
        }
    }

    pub fn uses_gpu(&self) -> bool {
        self.uses_gpu
    }

    #[inline]
    fn add_tensor(&mut self, tensor: &'a Tensor, sending: Sending, wait: &Wait<'_>) -> Result<()> {
        let gpu = tensor.device().gpu(wait)?;
        let reference = tensor.reference(sending == Sending::Copy);
        if gpu.is_none() && reference.is_none() && tensor.layout().nbytes() <= SMALL {
            self.add_inline(tensor);
            return Ok(());
        }
        self.add_block(tensor, gpu, reference, sending, wait)
    }

    #[inline]
    fn add_inline(&mut self, tensor: &'a Tensor) {
        let len = tensor.layout().nbytes();
        self.head.push(tag::INLINE);
        if len > 0 && tensor.layout().is_contiguous() {
            self.head.layout(tensor.layout());
            // SAFETY: the tensor is on the host, and has just these bytes.
            self.borrowed = unsafe { std::slice::from_raw_parts(tensor.data_ptr(), len) };
            return;
        }
        let packed = tensor.layout().packed();
        self.head.layout(&packed);
        self.head.reserve(len);
        // SAFETY: the copy writes every reserved byte.
        unsafe {
            Plan::new(tensor.layout(), &packed)
                .execute(self.head.as_mut_ptr().add(self.head.len()) as usize, tensor.data_ptr() as usize);
            self.head.set_len(self.head.len() + len);
        }
    }

    /// Adds a tensor that goes by `reference`, or whose snapshot has a block.
    fn add_block(
        &mut self,
        tensor: &'a Tensor,
        gpu: Option<&'static Gpu>,
        reference: Option<Arc<Block>>,
        sending: Sending,
        wait: &Wait<'_>,
    ) -> Result<()> {
        let mut fence = None;
        if let Some(gpu) = gpu.filter(|_| reference.is_none() || sending != Sending::Finished) {
            tensor.order_before(tensor.stream(), wait)?;
            if reference.is_none() && !self.group.shares(gpu)? {
                return self.add_staged(gpu, tensor);
            }
            fence = Some(self.fence_for(gpu, tensor, wait)?);
        }
        if let Some(block) = reference {
            return self.add_reference(tensor, block, gpu, wait);
        }
        self.head.tensor(&tensor.layout().packed(), Placement { offset: 0, shared: false, read_only: false });
        fence.map_or(&mut self.on_host, |fence| &mut self.fences[fence].1).add(tensor, &mut self.claims);
        Ok(())
    }

    fn add_staged(&mut self, gpu: &'static Gpu, tensor: &Tensor) -> Result<()> {
        let (stream, packed) = (tensor.stream(), tensor.layout().packed());
        let index =
            self.shipments.iter().position(|shipment| (shipment.gpu.index, shipment.stream) == (gpu.index, stream));
        let index = index.unwrap_or(self.shipments.len());
        if index == self.shipments.len() {
            gpu.bind()?.refuse_capture(stream)?;
            self.shipments.push(Shipment { gpu, stream, tensors: Vec::new() });
        }
        self.head.push(tag::STAGED);
        self.head.put(&(index as u32).to_ne_bytes());
        self.head.layout(&packed);
        self.shipments[index].tensors.push((tensor.clone(), packed));
        Ok(())
    }

    fn add_reference(
        &mut self,
        tensor: &Tensor,
        block: Arc<Block>,
        gpu: Option<&'static Gpu>,
        wait: &Wait<'_>,
    ) -> Result<()> {
        if let Some(gpu) = gpu.filter(|_| block.hold().group != *self.group) {
            // A block of this group on that GPU keeps the message from consumers that lack the GPU.
            self.extras.push(self.group.allocate_on(Some(gpu), 0, wait)?.into_parts().0);
        }
        self.refer_to(block.hold(), wait)?;
        self.head.tensor(tensor.layout(), ticket::placement(tensor, &block));
        self.holds.push(block);
        Ok(())
    }

    /// Names the block of the next item, which the caller keeps held.
    fn refer_to(&mut self, hold: &Hold, wait: &Wait<'_>) -> Result<()> {
        if hold.group == *self.group {
            self.claims.push(hold.id);
            return Ok(());
        }
        // The message carries a member of the other group, which keeps both that group and the ticket alive.
        if self.escorts.iter().all(|escort| escort.group != hold.group) {
            let (block, escort) = Escort::engage(self.group, &hold.group, wait)?;
            self.extras.push(block);
            self.escorts.push(escort);
        }
        let seat = self.escorts.iter().find(|escort| escort.group == hold.group).map(|escort| escort.seat);
        self.head.stub(Stub::issue(hold, seat, wait)?);
        Ok(())
    }

    fn claim(&mut self, hold: Arc<Hold>) {
        self.claims.push(hold.id);
        self.holds.push(hold);
    }

    fn check_claims(&self) -> Result<()> {
        if self.claims.len() + self.extras.len() + self.fences.len() + 2 * self.shipments.len() < MAX_CLAIMS {
            Ok(())
        } else {
            Err(too_many_blocks())
        }
    }

    /// The index of the fence for `tensor`'s stream.
    fn fence_for(&mut self, gpu: &'static Gpu, tensor: &Tensor, wait: &Wait<'_>) -> Result<usize> {
        let stream = tensor.stream();
        if let Some(index) =
            self.fences.iter().position(|(fence, _)| (fence.gpu.index, fence.stream) == (gpu.index, stream))
        {
            return Ok(index);
        }
        gpu.bind()?.refuse_capture(stream)?;
        self.uses_gpu = true;
        self.fences.push((SendFence::new(self.group, gpu, stream, wait)?, Snapshots::default()));
        Ok(self.fences.len() - 1)
    }

    /// Allocates the blocks, makes or queues the copies, and spills an envelope that is too large for the log.
    fn finish(&mut self, wait: &Wait<'_>) -> Result<()> {
        let mut on_gpus = SmallVec::<[_; 1]>::new();
        for (fence, snapshots) in std::mem::take(&mut self.fences) {
            let (batch, blocks) = snapshots.allocate(self.group, Some(fence.gpu), &mut self.claims, wait)?;
            self.holds.push(blocks.clone());
            on_gpus.push((fence, batch, Box::new((snapshots.sources(), blocks))));
        }
        if !self.on_host.is_empty() {
            let (batch, blocks) = self.on_host.allocate(self.group, None, &mut self.claims, wait)?;
            self.holds.push(blocks);
            // SAFETY: the items are alive, the blocks have their packed sizes, and nobody else knows of those.
            unsafe { batch.execute(wait) };
            kill_point("copied the tensors");
        }
        for (index, shipment) in std::mem::take(&mut self.shipments).into_iter().enumerate() {
            let blocks = shipment.launch(self.group, wait)?;
            self.claims.insert_many(2 * index, blocks.iter().map(|hold| hold.id));
            self.holds.extend(blocks.map(|hold| hold as _));
        }
        for (fence, batch, sides) in on_gpus {
            wait.detached(|| {
                let bound = fence.gpu.bind()?;
                // SAFETY: the blocks have the packed sizes, and the launch keeps both sides until the stream is done with them.
                unsafe { batch.enqueue(&bound, fence.stream) }.and(fence.launch(&bound, sides))
            })?;
            self.claim(fence.hold);
        }
        self.claims.extend(self.extras.iter().map(|hold| hold.id));
        if self.len() > MAX_RECORD {
            self.stop_borrowing();
            let (head, body) = (&self.head[..], self.body);
            let allocation = self.group.allocate(Space::HOST, head.len() + body.len(), wait)?;
            let (address, warm) = (allocation.span.address, allocation.warm);
            // SAFETY: the block has room for both, and nobody else knows of it.
            wait.detached(|| unsafe {
                copy_bytes(address, head, warm);
                copy_bytes(address + head.len(), body, warm.saturating_sub(head.len()));
            });
            self.claim(Arc::new(allocation.into_parts().0));
            self.spilled = true;
        }
        Ok(())
    }
}

fn too_many_blocks() -> Error {
    Error::Invalid(format!(
        "a message can hold at most {} tensors that are large, shared or on a GPU; split it",
        MAX_CLAIMS - 1
    ))
}
