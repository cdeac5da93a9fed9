//! Handing a queue or a shared tensor to a process by any route that carries bytes.

use super::incoming::Preparations;
use super::wire::{Placement, Reader, Write, tag};
use super::{Item, incoming};
use crate::arena::{Bearer, Block, Hold, Stub};
use crate::tensor::Tensor;
use crate::{Error, Result, Wait};

/// A reference to a queue or to a tensor in the arena, as plain bytes.
///
/// It can be opened once, by any process of the same user, and lasts until then, until its
/// [`Bearer`] is gone or until the group ends.
///
/// ```
/// use tensorferry::{Item, Queue, Ticket, Wait};
///
/// let wait = Wait::forever();
/// let text = Ticket::new(&Queue::new(0, &wait)?.into(), None, &wait)?.to_string();
/// // ...in another process:
/// let ticket: Ticket = text.parse()?;
/// assert!(matches!(ticket.open(&wait)?, Item::Queue(_)));
/// assert!(ticket.open(&wait).is_err());
/// # Ok::<(), tensorferry::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Ticket(Vec<u8>);

impl Ticket {
    /// Issues a ticket for `item`. For a tensor on a GPU, it first waits for the tensor's stream.
    pub fn new(item: &Item, bearer: Option<&Bearer>, wait: &Wait<'_>) -> Result<Self> {
        let mut bytes = Vec::new();
        let issue = |hold: &Hold| match bearer {
            Some(bearer) if *bearer.group() != hold.group => {
                Err(Error::Invalid("the bearer of a ticket must belong to the ticket's group".into()))
            }
            _ => Stub::issue(hold, bearer.map(Bearer::seat), wait),
        };
        match item {
            Item::Queue(queue) => {
                bytes.stub(issue(queue.hold())?);
                bytes.push(tag::QUEUE);
            }
            Item::Tensor(tensor) if let Some(block) = tensor.block() => {
                tensor.synchronise(wait)?;
                bytes.stub(issue(block.hold())?);
                bytes.tensor(tensor.layout(), placement(tensor, &block));
            }
            _ => return Err(Error::Invalid("only a queue or a tensor in shared memory can have a ticket".into())),
        }
        Ok(Self(bytes))
    }

    /// Opens the ticket, joining its group if need be.
    pub fn open(&self, wait: &Wait<'_>) -> Result<Item> {
        incoming::read_item(&mut Reader(&self.0), &mut std::iter::empty(), &mut Preparations::default(), wait)
    }
}

pub(super) fn placement(tensor: &Tensor, block: &Block) -> Placement {
    Placement {
        offset: tensor.data_ptr() as usize - block.span.address,
        shared: block.is_shared(),
        read_only: tensor.is_read_only(),
    }
}

impl std::fmt::Display for Ticket {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.iter().try_for_each(|byte| write!(out, "{byte:02x}"))
    }
}

impl std::str::FromStr for Ticket {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let byte = |start: usize| u8::from_str_radix(text.get(start..start + 2)?, 16).ok();
        let bytes: Option<_> = (0..text.len()).step_by(2).map(byte).collect();
        bytes.map(Self).ok_or_else(|| Error::Invalid("this text is not a tensorferry ticket".into()))
    }
}
