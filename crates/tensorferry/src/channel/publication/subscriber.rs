//! A reader of a publication.

use std::sync::OnceLock;

use super::super::wire::{MALFORMED, Reader};
use super::super::{Queue, Value};
use super::door::{self, Writer};
use crate::arena::Group;
use crate::cuda::Gpu;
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
    /// The part on the host, if there is one; its copy on a GPU, once that has been asked for; and its group.
    host: Option<(Tensor, OnceLock<Tensor>, Group)>,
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

    /// The latest version's number.
    pub fn version(&self) -> u64 {
        self.queue.dropped() + 1
    }

    /// Waits for a version with a higher number. It fails with [`Error::PublisherGone`] if there will be none.
    pub fn wait(&self, newer_than: u64, wait: &Wait<'_>) -> Result<Version> {
        let group = self.queue.group();
        group.do_chores(wait);
        loop {
            // First, so that the writer's last version is not missed.
            let is_there = self.writer.is_there(group);
            if self.version() > newer_than {
                return self.latest(wait);
            }
            if !is_there {
                return Err(Error::PublisherGone(self.name.clone()));
            }
            if !self.queue.await_dropped(newer_than, wait)? && !group.member.has_keeper() {
                return Err(Error::KeeperLost);
            }
        }
    }

    /// The latest version, even if the writer has gone.
    pub fn latest(&self, wait: &Wait<'_>) -> Result<Version> {
        let (message, group) = (self.queue.peek(self.device.unwrap_or(Device::Cpu), wait)?, self.queue.group());
        let (mut reader, mut host, wait) = (Reader(&message.body), None, &wait.unlimited());
        let number = reader.value()?;
        let parts = message.items.into_iter().map(|item| {
            let (bytes, uuid) = (item.into_tensor().ok_or(MALFORMED)?, reader.value::<[u8; 16]>()?);
            let is_of_host = uuid == [0; 16] && bytes.device() == Device::Cpu;
            let device = match self.device {
                Some(device) if !is_of_host => device,
                _ if uuid == [0; 16] => bytes.device(),
                _ => Device::Cuda(wait.detached(|| Gpu::by_uuid(uuid))?.index),
            };
            if device != bytes.lies_on() {
                return private_copy(bytes, device, group, wait);
            }
            let view = if device == Device::Cpu { bytes.copy_on_write(wait) } else { bytes.write_protected(wait) }?;
            if is_of_host {
                host = Some((view.clone(), OnceLock::new(), group.clone()));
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

/// A part's copy in this process's own memory. In an arena, sharing one of its tensors would share them all.
fn private_copy(part: Tensor, device: Device, group: &Group, wait: &Wait<'_>) -> Result<Tensor> {
    let is_direct = part.device() == device || part.device() == Device::Cpu || device == Device::Cpu;
    let part = if is_direct { part.on_own_stream(wait)? } else { private_copy(part, Device::Cpu, group, wait)? };
    let copy = Tensor::unshared(group, part.layout().clone(), device, wait)?;
    copy.assign(&part, wait).map(|()| copy)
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

    /// Moves the tensors out, which is quicker than cloning them.
    pub fn take_tensors(&mut self) -> Vec<Tensor> {
        std::mem::take(&mut self.tensors)
    }

    /// One of its host tensors on a GPU, which must be the same in every call. All are copied at the
    /// first, so those that share memory here do so there. Any other tensor is returned as it is.
    pub fn deliver(&self, tensor: Tensor, device: Device, wait: &Wait<'_>) -> Result<Tensor> {
        let Some((part, copy, group)) =
            self.host.as_ref().filter(|_| tensor.device() == Device::Cpu && device != Device::Cpu)
        else {
            return Ok(tensor);
        };
        if copy.get().is_none() {
            let _ = copy.set(private_copy(part.clone(), device, group, wait)?);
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
