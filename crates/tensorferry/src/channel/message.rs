//! What a queue carries.

use std::ops::{Deref, Range};

use smallvec::SmallVec;

use super::Queue;
use crate::arena::{Hold, Span};
use crate::os::Handle;
use crate::tensor::{Device, Tensor};

/// Something that travels beside a message's bytes.
#[derive(Debug)]
pub enum Item {
    /// It arrives with its type, shape, memory order and device.
    Tensor(Tensor),
    /// The receiver gets the same queue.
    Queue(Queue),
    /// The receiver gets a duplicate. The keeper holds one meanwhile, so it outlives the sender.
    Handle(Handle),
}

impl Item {
    /// Whether it is a tensor on a GPU.
    pub fn is_on_gpu(&self) -> bool {
        matches!(self, Self::Tensor(tensor) if tensor.device() != Device::Cpu)
    }

    /// The tensor, if it is one.
    pub fn into_tensor(self) -> Option<Tensor> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }
}

impl From<Tensor> for Item {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<Queue> for Item {
    fn from(queue: Queue) -> Self {
        Self::Queue(queue)
    }
}

/// What a send does with a tensor that lies in the arena but is not shared on purpose, such as a received one.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Sending {
    /// Takes a snapshot, as of any other tensor, so the sender may write to it again.
    Copy,
    /// Passes it on as it is. The sender promises not to write to it again.
    PassOn,
    /// As `PassOn`, with the sender's word that no GPU work on such tensors is still queued.
    Finished,
}

/// A received message.
#[derive(Debug, Default)]
pub struct Message {
    /// The sender's bytes.
    pub body: Body,
    /// The sender's items, in order.
    pub items: SmallVec<[Item; 2]>,
}

/// The bytes of a received message.
pub struct Body {
    pub(super) envelope: Envelope,
    pub(super) range: Range<usize>,
}

/// A message's encoded items, followed by its body.
pub(super) enum Envelope {
    /// Copied out of the queue's log.
    Small(SmallVec<[u8; 32]>),
    /// At the start of a host block of its own.
    Spilled { _hold: Hold, span: Span },
}

impl Default for Body {
    fn default() -> Self {
        Self { envelope: Envelope::Small(SmallVec::new()), range: 0..0 }
    }
}

impl Deref for Envelope {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Small(bytes) => bytes,
            // SAFETY: the block is held and mapped, and only its sender ever wrote to it.
            Self::Spilled { span, .. } => unsafe { std::slice::from_raw_parts(span.address as *const u8, span.len) },
        }
    }
}

impl Deref for Body {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.envelope[self.range.clone()]
    }
}

impl std::fmt::Debug for Body {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "Body({} bytes)", self.len())
    }
}
