//! A reader of a publication.

use std::sync::OnceLock;

use super::super::wire::{MALFORMED, Reader};
use super::super::{Message, Queue, Value};
use super::door::{self, Writer};
use crate::arena::Group;
use crate::cuda::Gpu;
use crate::shared::Position;
use crate::tensor::{Device, Tensor};
use crate::{Error, Result, Wait};

/// Reads what a [`Publisher`](super::Publisher) publishes.
#[derive(Clone)]
pub struct Subscriber {
    name: String,
    queue: Queue,
    writer: Writer,
    device: Option<Device>,
}

/// One whole version. Its tensors stay as they are for as long as any of them is held.
///
/// Writes to its host tensors stay in this value. Its GPU tensors are read-only: a write faults.
pub struct Version {
    number: u64,
    body: Vec<u8>,
    tensors: Vec<Tensor>,
    /// The part on the host, if there is one, and its copy on a GPU once that has been asked for.
    host: Option<(Tensor, OnceLock<Tensor>)>,
}

impl Subscriber {
    /// Attaches to `name`. It fails with [`Error::UnknownName`] at once if nobody publishes that.
    pub fn attach(name: &str, wait: &Wait<'_>) -> Result<Self> {
        Self::enter(name, false, wait)
    }

    /// As [`Self::attach`], but waits for the name to appear.
    pub fn attach_when_published(name: &str, wait: &Wait<'_>) -> Result<Self> {
        Self::enter(name, true, wait)
    }

    fn enter(name: &str, is_patient: bool, wait: &Wait<'_>) -> Result<Self> {
        door::enter(name, is_patient, wait).map(|(queue, writer)| Self {
            name: name.into(),
            queue,
            writer,
            device: None,
        })
    }

    /// Has GPU tensors arrive on `device`, as copies if they lie elsewhere. [`Version::deliver`] brings those on the host.
    pub fn on(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// The latest version, even if the writer has gone.
    pub fn latest(&self, wait: &Wait<'_>) -> Result<Version> {
        self.open(self.peek(wait)?.2, wait)
    }

    /// The latest version's number.
    pub fn version(&self, wait: &Wait<'_>) -> Result<u64> {
        Ok(self.peek(wait)?.0)
    }

    /// Waits for a version with a higher number. It fails with [`Error::PublisherGone`] if there will be none.
    pub fn wait(&self, newer_than: u64, wait: &Wait<'_>) -> Result<Version> {
        let (group, mut seen) = (self.queue.group(), None);
        loop {
            // First, so that the writer's last version is not missed.
            let is_there = self.writer.is_there(group);
            if seen != Some(self.queue.head()) {
                match self.peek(wait)? {
                    (number, _, message) if number > newer_than => return self.open(message, wait),
                    (_, head, _) => seen = Some(head),
                }
            }
            if !is_there {
                return Err(Error::PublisherGone(self.name.clone()));
            }
            if !self.queue.await_head(seen, wait)? && !group.member.has_keeper() {
                return Err(Error::KeeperLost);
            }
        }
    }

    fn peek(&self, wait: &Wait<'_>) -> Result<(u64, Position, Message)> {
        let (head, message) = self.queue.peek(self.device.unwrap_or(Device::Cpu), wait)?;
        Ok((Reader(&message.body).value()?, head, message))
    }

    fn open(&self, message: Message, wait: &Wait<'_>) -> Result<Version> {
        let (mut reader, mut host, wait) = (Reader(&message.body), None, &wait.unlimited());
        let number = reader.value()?;
        let parts = message.items.into_iter().map(|item| {
            let (bytes, uuid) = (item.into_tensor().ok_or(MALFORMED)?, reader.value::<[u8; 16]>()?);
            let natural = if uuid == [0; 16] {
                bytes.device()
            } else {
                Device::Cuda(wait.detached(|| Gpu::by_uuid(uuid))?.index)
            };
            let device = self.device.filter(|_| natural != Device::Cpu).unwrap_or(natural);
            if device != bytes.lies_on() {
                return bytes.copied_for_reader(device, wait);
            }
            let view = if device == Device::Cpu { bytes.copy_on_write(wait) } else { bytes.write_protected(wait) }?;
            if natural == Device::Cpu {
                host = Some((view.clone(), OnceLock::new()));
            }
            Ok(view)
        });
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let tensors = (0..reader.value::<usize>()?).map(|_| {
            let [part, offset]: [usize; 2] = reader.value()?;
            parts.get(part).ok_or(MALFORMED)?.view(offset, reader.layout()?).ok_or(MALFORMED)
        });
        Ok(Version { number, tensors: tensors.collect::<Result<_>>()?, body: reader.0.into(), host })
    }
}

impl Tensor {
    /// A copy that counts against this process's own group, and not the writer's.
    fn copied_for_reader(&self, device: Device, wait: &Wait<'_>) -> Result<Self> {
        self.clone().on_own_stream(wait)?.copy_to(device, &Group::home(wait)?, wait)
    }
}

impl Version {
    /// 1 for a writer's first, and one more for each update.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// The tree that was published.
    pub fn tree(&self) -> Result<Value> {
        Value::decode(&self.body, self.tensors.iter().cloned().map(Into::into))
    }

    /// The writer's bytes, which for a tree are its encoding.
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// The writer's tensors, in order.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// One of its host tensors on a GPU, which must be the same in every call. All are copied at the
    /// first, so those that share memory here do so there. Any other tensor is returned as it is.
    pub fn deliver(&self, tensor: Tensor, device: Device, wait: &Wait<'_>) -> Result<Tensor> {
        let Some((part, copy)) = self.host.as_ref().filter(|_| tensor.device() == Device::Cpu && device != Device::Cpu)
        else {
            return Ok(tensor);
        };
        if copy.get().is_none() {
            let _ = copy.set(part.copied_for_reader(device, wait)?);
        }
        let offset = (tensor.data_ptr() as usize).wrapping_sub(part.data_ptr() as usize);
        let view = copy
            .get()
            .filter(|copy| copy.device() == device)
            .and_then(|copy| copy.view(offset, tensor.layout().clone()));
        view.ok_or_else(|| {
            Error::Invalid(format!("{tensor:?} is not of this version, or that is on another GPU than {device}"))
        })
    }
}
