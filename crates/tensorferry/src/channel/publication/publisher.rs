//! The writer of a publication.

use super::super::{Item, Queue, Sending, Value};
use super::door::Door;
use super::placing::{self, Contents};
use crate::arena::{Group, Uninherited};
use crate::tensor::{Batch, DType, Device, Direction, Layout, Piece, Tensor, relay};
use crate::{Error, Result, Wait};

/// Publishes versions of a tree under a name, for any process of this user on this machine.
///
/// The name is free again when this is dropped, or its process dies. Readers keep the last version.
///
/// ```
/// use tensorferry::{Publisher, Subscriber, Tensor, Value, Wait};
///
/// let (name, wait) = (format!("weights-{}", std::process::id()), Wait::forever());
/// let weights = |value: f32| Tensor::from_vec(vec![value; 4], &[4]).map(|w| Value::dict([("w", w.into())]));
/// let mut publisher = Publisher::new(&name, &wait)?;
/// publisher.update(&weights(1.0)?, &wait)?;
///
/// // ...in any other process:
/// let subscriber = Subscriber::attach(&name, &wait)?;
/// let first = subscriber.latest(&wait)?;
/// publisher.update(&weights(2.0)?, &wait)?;
/// let second = subscriber.wait(first.number(), &wait)?;
/// assert_eq!(first.tree()?.get("w").unwrap().as_tensor().unwrap().to_vec::<f32>()?, [1.0; 4]);
/// assert_eq!(second.tensors()[0].to_vec::<f32>()?, [2.0; 4]);
/// # Ok::<(), tensorferry::Error>(())
/// ```
pub struct Publisher {
    _door: Door,
    number: u64,
    state: Uninherited<State>,
}

struct State {
    queue: Queue,
    current: (Vec<Part>, Vec<u8>),
    /// The parts of the version before, to be written again unless a reader still has them.
    spare: Vec<Part>,
}

/// The memory of a version's tensors on one device.
#[derive(Clone, Debug)]
pub struct Part {
    /// Where readers get the tensors.
    pub device: Device,
    /// The bytes. They are on the host if `device` is a GPU whose memory cannot be shared.
    pub bytes: Tensor,
    warm: usize,
}

impl Publisher {
    /// Takes `name`. Readers can attach once there is a first version.
    pub fn new(name: &str, wait: &Wait<'_>) -> Result<Self> {
        let queue = Queue::new(0, wait)?;
        let _door = Door::open(name, &queue, wait)?;
        Ok(Self {
            _door,
            number: 0,
            state: Uninherited::new(State { queue, current: Default::default(), spare: Vec::new() }),
        })
    }

    fn state<T>(&self, work: impl FnOnce(&mut State) -> T) -> Result<T> {
        const INHERITED: &str = "this publication belongs to the process that this one was forked from";
        self.state.with(work).ok_or_else(|| Error::Invalid(INHERITED.into()))
    }

    /// The number of the latest version. The first is 1.
    pub fn version(&self) -> u64 {
        self.number
    }

    /// Publishes a copy of `tree`, and returns its version's number. After an error, the last version stands.
    ///
    /// It waits for its copies, which on a GPU follow the work on each tensor's stream, and never for a reader.
    pub fn update(&mut self, tree: &Value, wait: &Wait<'_>) -> Result<u64> {
        tree.encode().and_then(|(body, items)| self.update_encoded(&body, &items, wait))
    }

    /// As [`Self::update`], for any bytes and the tensors that go with them.
    pub fn update_encoded(&mut self, body: &[u8], items: &[Item], wait: &Wait<'_>) -> Result<u64> {
        let tensors = items.iter().map(|item| match item {
            Item::Tensor(tensor) => Ok(tensor),
            _ => Err(Error::Invalid("a publication can hold tensors and plain data, but no queue or handle".into())),
        });
        let tensors = tensors.collect::<Result<Vec<_>>>()?;
        let (contents, manifest) = placing::place(&tensors, body)?;
        let parts = self.draft(&contents.iter().map(|part| (part.device, part.len)).collect::<Vec<_>>(), wait)?;
        for (part, contents) in parts.iter().zip(&contents) {
            // All of a part's copies go on the stream of its first tensor.
            let stream = contents.copies[0].0.stream();
            tensors
                .iter()
                .filter(|tensor| tensor.device() == part.device)
                .try_for_each(|tensor| tensor.order_before(stream, wait))?;
            part.fill(contents, &self.state(|state| state.queue.group().clone())?, wait)?;
        }
        self.release(parts, manifest, wait)
    }

    /// The latest version's parts and its manifest, from which a writer on another machine can publish the same.
    pub fn current(&self) -> Result<(Vec<Part>, Vec<u8>)> {
        self.state(|state| state.current.clone())
    }

    /// Unwritten parts with these devices and sizes, for [`Self::release`].
    pub fn draft(&mut self, sizes: &[(Device, usize)], wait: &Wait<'_>) -> Result<Vec<Part>> {
        let (group, mut spare) = self.state(|state| (state.queue.group().clone(), std::mem::take(&mut state.spare)))?;
        group.do_chores(wait);
        spare.retain(|part| sizes.contains(&(part.device, part.bytes.layout().nbytes())) && part.bytes.is_sole_user());
        let part = |&(device, len): &(Device, usize)| {
            if let Some(index) =
                spare.iter().position(|part| (part.device, part.bytes.layout().nbytes()) == (device, len))
            {
                return Ok(Part { warm: len, ..spare.swap_remove(index) });
            }
            let place = match device {
                Device::Cuda(index) if group.why_staged(index, wait)?.is_none() => device,
                _ => Device::Cpu,
            };
            let (bytes, warm) = Tensor::allocate(&group, Layout::contiguous(DType::UInt8, &[len])?, place, wait)?;
            Ok(Part { device, bytes, warm })
        };
        sizes.iter().map(part).collect()
    }

    /// Publishes parts that have been written, and that nothing will write again.
    pub fn release(&mut self, parts: Vec<Part>, manifest: Vec<u8>, wait: &Wait<'_>) -> Result<u64> {
        let mut body = (self.number + 1).to_ne_bytes().to_vec();
        for part in &parts {
            let staged_for = part.device.gpu(wait)?.filter(|_| part.bytes.device() == Device::Cpu);
            body.extend(staged_for.map_or([0; 16], |gpu| gpu.uuid));
        }
        body.extend_from_slice(&manifest);
        let items: Vec<_> = parts.iter().map(|part| part.bytes.clone().into()).collect();
        let queue = self.state(|state| state.queue.clone())?;
        queue.put(&body, &items, Sending::Finished, wait)?;
        self.number += 1;
        self.state(|state| state.spare = std::mem::replace(&mut state.current, (parts, manifest)).0)?;
        queue.keep_only_newest(wait).map(|()| self.number)
    }
}

impl Part {
    fn fill(&self, contents: &Contents, group: &Group, wait: &Wait<'_>) -> Result<()> {
        let (base, stream) = (self.bytes.data_ptr() as usize, contents.copies[0].0.stream());
        let gpu = self.device.gpu(wait)?;
        if let Some(gpu) = gpu.filter(|_| self.bytes.device() == Device::Cpu) {
            let pack = |(source, packed, _): &(Tensor, Layout, usize)| {
                if source.layout() == packed { Ok(source.clone()) } else { source.copy_to(self.device, group, wait) }
            };
            contents.copies[0].0.synchronise(wait)?;
            let sources = contents.copies.iter().map(pack).collect::<Result<Vec<_>>>()?;
            let piece = |(source, (_, packed, offset)): (&Tensor, &(Tensor, Layout, usize))| Piece {
                offset: *offset,
                on_gpu: source.data_ptr() as usize,
                len: packed.nbytes(),
            };
            let pieces: Vec<_> = sources.iter().zip(&contents.copies).map(piece).collect();
            // SAFETY: the pieces lie in the part, which no reader has, and the sources' work has finished.
            return wait.detached(|| unsafe { relay(gpu, base, &pieces, Direction::ToHost { warm: self.warm }) });
        }
        let mut batch = Batch::default();
        for (source, packed, offset) in &contents.copies {
            batch.add(source, packed, base + offset, self.warm.saturating_sub(*offset));
        }
        // SAFETY: the copies lie in the part, which no reader has.
        unsafe {
            match gpu {
                Some(gpu) => batch.run_on(gpu, stream, wait)?,
                None => batch.execute(wait),
            }
        }
        Ok(())
    }
}
