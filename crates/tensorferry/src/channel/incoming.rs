//! Turning an envelope and its blocks back into items.

use super::message::Envelope;
use super::wire::{MALFORMED, Reader, tag};
use super::{Body, Item, Message, Queue};
use crate::arena::{Block, Hold};
use crate::shared::Space;
use crate::tensor::Tensor;
use crate::{Result, Wait};

/// Opens a message that has been taken. An empty `record` stands for an envelope in the last block.
pub(super) fn open(record: Vec<u8>, mut blocks: Vec<Hold>, wait: &Wait<'_>) -> Result<Message> {
    let envelope = if record.is_empty() {
        let hold = blocks.pop().filter(|hold| hold.space() == Space::HOST).ok_or(MALFORMED)?;
        Envelope::Spilled { span: hold.span(wait)?, _hold: hold }
    } else {
        Envelope::Small(record)
    };
    let (mut reader, mut blocks) = (Reader(&envelope), blocks.into_iter());
    let (count, body_len) = (reader.value::<u32>()?, reader.value()?);
    let mut items = smallvec::SmallVec::new();
    for _ in 0..count {
        items.push(read_item(&mut reader, &mut blocks, wait)?);
    }
    let start = envelope.len() - reader.0.len();
    let range = start..start + reader.bytes(body_len)?.len();
    Ok(Message { body: Body { envelope, range }, items })
}

#[inline]
pub(super) fn read_item(
    reader: &mut Reader<'_>,
    blocks: &mut impl Iterator<Item = Hold>,
    wait: &Wait<'_>,
) -> Result<Item> {
    let (hold, tag) = match reader.value()? {
        tag::INLINE => return read_inline(reader).map(Item::Tensor),
        tag::TICKET => (reader.stub()?.redeem(wait)?, reader.value()?),
        tag => (blocks.next().ok_or(MALFORMED)?, tag),
    };
    match tag {
        tag::TENSOR if hold.space() == Space::HOST || hold.space().is_gpu() => {
            let (layout, placement) = reader.tensor()?;
            let span = hold.span(wait)?;
            let block = Block::expose(hold, span);
            if placement.shared {
                block.share();
            }
            Ok(Tensor::in_block(block, placement.offset, layout)?.read_only_if(placement.read_only).into())
        }
        tag::QUEUE => Queue::over(hold, wait).map(Item::Queue),
        tag::HANDLE => hold.attachment(wait).map(Item::Handle),
        _ => Err(MALFORMED),
    }
}

/// Each small tensor gets memory of its own, so that keeping one keeps nothing else.
fn read_inline(reader: &mut Reader<'_>) -> Result<Tensor> {
    let layout = reader.layout()?;
    Tensor::copied_from(reader.bytes(layout.nbytes())?, layout).ok_or(MALFORMED)
}
