//! Turning an envelope and its blocks back into items.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::message::Envelope;
use super::staging::Landing;
use super::wire::{MALFORMED, Reader, tag};
use super::{Body, Item, Message, Queue};
use crate::arena::{Block, Group, Hold};
use crate::cuda::Gpu;
use crate::os::Handle;
use crate::shared::{Id, Space};
use crate::tensor::{Device, Tensor};
use crate::{Error, Receipt, Result, Wait};

/// What a consumer does for a message before taking it, so that a failure leaves it in the queue.
#[derive(Default)]
pub(super) struct Preparations {
    /// The GPU through which to use the others' memory, where it can reach that.
    pub gpu: Option<&'static Gpu>,
    /// By block: its hold, which keeps the id from being reused, and the handle that it carries.
    handles: FxHashMap<Id, (Hold, Option<Handle>)>,
    joined: Vec<Group>,
    /// By fence: its hold, and the room made for its shipment. They are for the message of `landings_for`.
    landings: FxHashMap<Id, (Hold, Landing)>,
    landings_for: Option<Receipt>,
    /// The tensors of the shipments that have been brought to the GPU.
    landed: Vec<std::vec::IntoIter<Tensor>>,
    /// The group and the segment of the message's latest GPU tensor.
    opened: Option<(u128, u32)>,
}

impl Preparations {
    pub fn new(gpu: Option<&'static Gpu>) -> Self {
        Self { gpu, ..Self::default() }
    }

    pub fn has_handle(&self, id: Id) -> bool {
        self.handles.contains_key(&id)
    }

    pub fn has_landing(&self, id: Id) -> bool {
        self.landings.contains_key(&id)
    }

    /// Frees the room that was made for a message which another consumer has taken, now that `next` is the next.
    pub fn move_on_to(&mut self, next: Option<Receipt>) {
        if std::mem::replace(&mut self.landings_for, next) != next {
            self.landings.clear();
        }
    }

    /// Makes room on a GPU for the shipment behind a fence.
    pub fn make_room(&mut self, fence: Hold, wait: &Wait<'_>) -> Result<()> {
        let landing = Landing::prepare(&fence, self.gpu, wait)?;
        self.landings.insert(fence.id, (fence, landing));
        Ok(())
    }

    /// Maps a block, fetches the handle that it carries, or joins the group that it bears tickets for.
    pub fn prepare(&mut self, hold: Hold, wait: &Wait<'_>) -> Result<()> {
        if hold.space() != Space::HANDLE {
            return hold.map_for(self.gpu, wait).map(drop);
        }
        let handle = match hold.group.control().segment_of(hold.id).bears_for().map(|name| Group::join(name, wait)) {
            None => Some(hold.attachment(wait)?),
            // The message can never be opened, which taking it reports.
            Some(Err(Error::KeeperLost)) => None,
            Some(group) => {
                self.joined.push(group?);
                None
            }
        };
        self.handles.insert(hold.id, (hold, handle));
        Ok(())
    }
}

/// Opens a message that has been taken. An empty `record` stands for an envelope in the last block.
pub(super) fn open(
    record: Vec<u8>,
    mut blocks: Vec<Hold>,
    prepared: &mut Preparations,
    wait: &Wait<'_>,
) -> Result<Message> {
    let envelope = if record.is_empty() {
        let hold = blocks.pop().filter(|hold| hold.space() == Space::HOST).ok_or(MALFORMED)?;
        Envelope::Spilled { span: hold.span(wait)?, _hold: hold }
    } else {
        Envelope::Small(record.into())
    };
    let (mut reader, mut blocks) = (Reader(&envelope), blocks.into_iter());
    while let Some((_, landing)) = blocks.as_slice().first().and_then(|fence| prepared.landings.remove(&fence.id)) {
        prepared.landed.push(landing.fill(&blocks.nth(1).ok_or(MALFORMED)?, wait)?);
    }
    let (count, body_len) = (reader.value::<u32>()?, reader.value()?);
    let mut items = SmallVec::with_capacity((count as usize).min(reader.0.len()));
    for _ in 0..count {
        items.push(read_item(&mut reader, &mut blocks, prepared, wait)?);
    }
    let start = envelope.len() - reader.0.len();
    let range = start..start + reader.bytes(body_len)?.len();
    Ok(Message { body: Body { envelope, range }, items })
}

/// Opens a record that has no blocks, where it lies in the log, so that each tensor is copied once.
#[inline]
pub(super) fn open_inline(record: &[u8], message: &mut Message) -> Result<()> {
    let mut reader = Reader(record);
    let (count, body_len) = (reader.value::<u32>()?, reader.value()?);
    for _ in 0..count {
        if reader.value::<u8>()? != tag::INLINE {
            return Err(MALFORMED);
        }
        message.items.push(Item::Tensor(read_inline(&mut reader)?));
    }
    message.body =
        Body { envelope: Envelope::Small(SmallVec::from_slice(reader.bytes(body_len)?)), range: 0..body_len };
    Ok(())
}

#[inline]
pub(super) fn read_item(
    reader: &mut Reader<'_>,
    blocks: &mut impl Iterator<Item = Hold>,
    prepared: &mut Preparations,
    wait: &Wait<'_>,
) -> Result<Item> {
    let (hold, tag) = match reader.value()? {
        tag::INLINE => return read_inline(reader).map(Item::Tensor),
        tag::STAGED => {
            let room = prepared.landed.get_mut(reader.value::<u32>()? as usize).and_then(Iterator::next);
            return room.ok_or(MALFORMED)?.view(0, reader.layout()?).map(Item::Tensor).ok_or(MALFORMED);
        }
        tag::TICKET => (reader.stub()?.redeem(wait)?, reader.value()?),
        tag => (blocks.next().ok_or(MALFORMED)?, tag),
    };
    match tag {
        tag::TENSOR if hold.space() == Space::HOST || hold.space().is_gpu() => {
            let (layout, placement) = reader.tensor()?;
            let span = hold.map_for(prepared.gpu, wait)?;
            let (segment, block) = ((hold.group.control().name(), hold.segment()), Block::expose(hold, span));
            if placement.shared {
                block.share();
            }
            let tensor = Tensor::in_block(block, placement.offset, layout)?.read_only_if(placement.read_only);
            let Some(gpu) = tensor.device().gpu(wait)? else { return Ok(tensor.into()) };
            let device = Device::Cuda(gpu.or_peer(prepared.gpu).index);
            // Opening a segment asks the driver about every other GPU, and a message's tensors are mostly in a few.
            if prepared.opened == Some(segment) && device == tensor.device() {
                return Ok(tensor.into());
            }
            prepared.opened = Some(segment);
            tensor.assume_on(device, wait).map(Item::Tensor)
        }
        tag::QUEUE => Queue::over(hold, wait).map(Item::Queue),
        tag::HANDLE => {
            prepared.handles.remove(&hold.id).and_then(|(_, handle)| handle).map(Item::Handle).ok_or(MALFORMED)
        }
        _ => Err(MALFORMED),
    }
}

/// Each small tensor gets memory of its own, so that keeping one keeps nothing else.
#[inline(always)]
fn read_inline(reader: &mut Reader<'_>) -> Result<Tensor> {
    let layout = reader.layout()?;
    let Some(tensor) = Tensor::copied_from(reader.bytes(layout.nbytes())?, layout) else { return Err(MALFORMED) };
    Ok(tensor)
}
