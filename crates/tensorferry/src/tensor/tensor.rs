//! The tensor type.

use std::any::Any;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use super::{DType, Element, Layout, Plan, copy_between_cores};
use crate::arena::{Block, Exposed, Group, PrivateBlock};
use crate::cuda::{Event, Gpu, Stream};
use crate::{Error, Result, Wait};

/// JAX copies anything that is less aligned.
const ALIGN: usize = 64;

/// Where a tensor's memory is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Debug)]
pub enum Device {
    /// Host memory.
    Cpu,
    /// The GPU with this index among those that this process sees.
    Cuda(u32),
}

impl Device {
    pub(crate) fn gpu(self, wait: &Wait<'_>) -> Result<Option<&'static Gpu>> {
        match self {
            Self::Cpu => Ok(None),
            Self::Cuda(index) if Gpu::in_use() => Gpu::by_index(index).map(Some),
            Self::Cuda(index) => wait.detached(|| Gpu::by_index(index)).map(Some),
        }
    }
}

impl std::fmt::Display for Device {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Cpu => out.write_str("cpu"),
            Self::Cuda(index) => write!(out, "cuda:{index}"),
        }
    }
}

#[derive(Clone)]
enum Memory {
    Arena(Arc<Block>),
    Private(Arc<[MaybeUninit<AtomicU8>]>),
    PrivateOnGpu(#[allow(dead_code, reason = "owned, not read")] Arc<Exposed>),
    Foreign(#[allow(dead_code, reason = "owned, not read")] Option<Arc<dyn Any + Send + Sync>>),
}

/// A view of memory that it keeps alive. Clones share that memory.
///
/// ```
/// let tensor = tensorferry::Tensor::from_vec(vec![1.0f32, 2.0, 3.0, 4.0], &[2, 2])?;
/// assert_eq!(tensor.layout().strides(), [8, 4]);
/// assert_eq!(tensor.to_vec::<f32>()?, [1.0, 2.0, 3.0, 4.0]);
/// # Ok::<(), tensorferry::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    address: usize,
    layout: Layout,
    pub(super) device: Device,
    stream: Stream,
    /// The end of the work that its producer had queued when it was handed to us.
    pub(super) ready: Option<Arc<Event>>,
    read_only: bool,
    memory: Memory,
}

impl Tensor {
    /// A tensor born in the shared memory of `group`, with unspecified contents. It is sent by reference.
    pub fn empty(group: &Group, dtype: DType, shape: &[usize], device: Device, wait: &Wait<'_>) -> Result<Self> {
        if let Device::Cuda(index) = device {
            group.require_sharing(index, wait)?;
        }
        Self::scratch(group, dtype, shape, device, wait)?.share(group, wait)
    }

    /// As [`Self::empty`], but not shared on purpose: it is like a received tensor, which [`Sending::PassOn`](crate::Sending::PassOn) passes on.
    pub fn scratch(group: &Group, dtype: DType, shape: &[usize], device: Device, wait: &Wait<'_>) -> Result<Self> {
        Ok(Self::allocate(group, Layout::contiguous(dtype, shape)?, device, wait)?.0)
    }

    /// A row-major host tensor that owns `elements`.
    pub fn from_vec<T: Element>(mut elements: Vec<T>, shape: &[usize]) -> Result<Self> {
        let layout = Layout::contiguous(T::DTYPE, shape)?;
        if layout.nbytes() != size_of_val(&elements[..]) {
            return Err(Error::Invalid(format!("{} elements do not make a tensor of shape {shape:?}", elements.len())));
        }
        // SAFETY: the vector has exactly the layout's bytes, and is its owner.
        Ok(unsafe { Self::from_raw(elements.as_mut_ptr().cast(), layout, Device::Cpu, Some(Arc::new(elements))) })
    }

    /// A row-major host tensor with a copy of `bytes` as its elements.
    pub fn from_bytes(bytes: &[u8], dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::copied_from(bytes, Layout::contiguous(dtype, shape)?).ok_or_else(|| {
            Error::Invalid(format!("{} bytes do not make a {dtype} tensor of shape {shape:?}", bytes.len()))
        })
    }

    /// A tensor in this process's own memory, provided that `layout` spans exactly `bytes`.
    #[inline]
    pub(crate) fn copied_from(bytes: &[u8], layout: Layout) -> Option<Self> {
        (layout.nbytes() == bytes.len() && layout.extent() == (0..bytes.len() as isize)).then(|| {
            let tensor = Self::private(layout);
            // SAFETY: the new tensor has room for exactly these bytes.
            unsafe { copy_between_cores(tensor.data_ptr(), bytes) };
            tensor
        })
    }

    /// Wraps memory that belongs to something else.
    ///
    /// # Safety
    /// The layout's elements at `data` must be valid on `device` until `owner` is dropped or, with
    /// no owner, for as long as any clone of the tensor exists. A send from a GPU keeps a clone
    /// until its copy has finished.
    pub unsafe fn from_raw(
        data: *mut u8,
        layout: Layout,
        device: Device,
        owner: Option<Arc<dyn Any + Send + Sync>>,
    ) -> Self {
        Self::over(Memory::Foreign(owner), data as usize, layout, device)
    }

    fn over(memory: Memory, address: usize, layout: Layout, device: Device) -> Self {
        Self { address, layout, device, stream: Stream::default(), ready: None, read_only: false, memory }
    }

    /// A tensor at `offset` in `block`, checked to lie inside it.
    pub(crate) fn in_block(block: Arc<Block>, offset: usize, layout: Layout) -> Result<Self> {
        let (span, extent) = (block.span, layout.extent());
        if offset
            .checked_add_signed(extent.start)
            .and(offset.checked_add_signed(extent.end))
            .is_none_or(|end| end > span.len)
        {
            return Err(Error::Corrupt("a tensor lies outside its block"));
        }
        Ok(Self::over(Memory::Arena(block), span.address + offset, layout, span.gpu.map_or(Device::Cpu, Device::Cuda)))
    }

    /// An unwritten tensor in the arena, unless that has no memory on its GPU, and how many of its leading bytes may have pages.
    pub(crate) fn allocate(group: &Group, packed: Layout, device: Device, wait: &Wait<'_>) -> Result<(Self, usize)> {
        group.do_chores(wait);
        let gpu = device.gpu(wait)?;
        if !gpu.map_or(Ok(true), |gpu| group.shares(gpu))? {
            return Ok((Self::unshared(group, packed, device, wait)?, 0));
        }
        let allocation = group.allocate_on(gpu, packed.nbytes(), wait)?;
        let warm = allocation.warm;
        let (hold, span) = allocation.into_parts();
        Ok((Self::in_block(Block::expose(hold, span), 0, packed)?, warm))
    }

    /// An unwritten tensor in this process's own memory, on any device.
    pub(crate) fn unshared(group: &Group, packed: Layout, device: Device, wait: &Wait<'_>) -> Result<Self> {
        let Some(gpu) = device.gpu(wait)? else { return Ok(Self::private(packed)) };
        let block = PrivateBlock::new(group, gpu, packed.nbytes(), wait)?;
        let address = block.address;
        Ok(Self::over(Memory::PrivateOnGpu(Arc::new(block.into())), address, packed, device))
    }

    /// The `layout` at `offset` bytes into this tensor of bytes, if it fits.
    pub(crate) fn view(&self, offset: usize, layout: Layout) -> Option<Self> {
        let end =
            offset.checked_add_signed(layout.extent().start).and(offset.checked_add_signed(layout.extent().end))?;
        (end <= self.layout.nbytes()).then(|| Self { address: self.address + offset, layout, ..self.clone() })
    }

    /// The `layout` at `address`, which the caller knows to lie in the same allocation as this tensor.
    pub(crate) fn reaching(&self, address: usize, layout: Layout) -> Self {
        Self { address, layout, ..self.clone() }
    }

    /// Whether it is the only tensor on its block in any process, and no queued GPU work can be reading that.
    pub(crate) fn is_sole_user(&self) -> bool {
        let Memory::Arena(block) = &self.memory else { return false };
        // In this order, which is the one in which a reader on another thread comes and goes.
        block.hold().is_last() && Arc::strong_count(block) == 1 && !block.was_lent.load(SeqCst)
    }

    /// An unwritten tensor in this process's own host memory.
    pub(super) fn private(packed: Layout) -> Self {
        let buffer = Arc::new_uninit_slice(packed.nbytes() + ALIGN - 1);
        let address = (buffer.as_ptr() as usize).next_multiple_of(ALIGN);
        Self::over(Memory::Private(buffer), address, packed, Device::Cpu)
    }

    /// The view at `index` in the first dimension, if there is one.
    pub fn row(&self, index: usize) -> Option<Self> {
        let ((len, shape), (stride, strides)) =
            self.layout.shape().split_first().zip(self.layout.strides().split_first())?;
        let layout = Layout::new(self.layout.dtype(), shape, strides).ok().filter(|_| index < *len)?;
        Some(Self {
            address: self.address.wrapping_add_signed(stride.wrapping_mul(index as isize)),
            layout,
            ..self.clone()
        })
    }

    /// The same tensor, whose contents are ready in the order of `stream`. Sends and copies are queued there.
    pub fn on_stream(self, stream: Stream) -> Self {
        Self { stream, ..self }
    }

    /// The same tensor, marked as not to be written if `read_only` is true.
    pub fn read_only_if(self, read_only: bool) -> Self {
        Self { read_only: self.read_only || read_only, ..self }
    }

    /// The address of the first element. It may be written through, unless the tensor is read-only.
    pub fn data_ptr(&self) -> *mut u8 {
        self.address as *mut u8
    }

    /// The element type, shape and strides.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Where the memory is.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The stream set by [`Self::on_stream`].
    pub fn stream(&self) -> Stream {
        self.stream
    }

    /// Whether it must not be written.
    pub fn is_read_only(&self) -> bool {
        self.read_only
    }

    /// Whether it is shared on purpose, and so is always sent by reference.
    pub fn is_shared(&self) -> bool {
        self.reference(true).is_some()
    }

    /// Whether its memory is a block of some group's arena.
    pub fn is_in_arena(&self) -> bool {
        self.block().is_some()
    }

    /// Whether its memory belongs to something that was given to [`Self::from_raw`].
    pub fn has_foreign_owner(&self) -> bool {
        matches!(self.memory, Memory::Foreign(Some(_)))
    }

    /// For memory that we allocated outside the arena, how many tensors are on it.
    pub fn private_users(&self) -> Option<usize> {
        if let Memory::Private(buffer) = &self.memory { Some(Arc::strong_count(buffer)) } else { None }
    }

    /// The group whose arena it lies in.
    pub fn group(&self) -> Option<Group> {
        self.block().map(|block| block.hold().group.clone())
    }

    /// The elements of a host tensor, in row-major order.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        if self.layout.dtype() != T::DTYPE {
            return Err(Error::Invalid(format!("cannot read {self:?} as {}", T::DTYPE)));
        }
        self.read()
    }

    /// The bytes of a host tensor's elements, in row-major order.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.read()
    }

    fn read<T: Element>(&self) -> Result<Vec<T>> {
        if self.device != Device::Cpu {
            return Err(Error::Invalid(format!("cannot read {self:?} from the host; copy it there first")));
        }
        let mut elements = vec![T::zeroed(); self.layout.nbytes() / size_of::<T>()];
        let plan = Plan::new(&self.layout, &Layout::contiguous(self.layout.dtype(), self.layout.shape())?);
        // SAFETY: the source is alive, and the vector has its packed size.
        unsafe { plan.execute(elements.as_mut_ptr() as usize, self.address) };
        Ok(elements)
    }

    /// Page-locks the host segment that it lies in, with the context of GPU `index`, so that copies
    /// to any GPU run at full speed. It does nothing to a tensor that is not in a host segment, or if the driver refuses.
    pub fn pin(&self, index: u32, wait: &Wait<'_>) -> Result<()> {
        match (self.block().filter(|_| self.device == Device::Cpu), Device::Cuda(index).gpu(wait)?) {
            (Some(block), Some(gpu)) => block.hold().pin_if_possible(gpu, wait),
            _ => Ok(()),
        }
    }

    pub(crate) fn bytes(&self) -> Range<usize> {
        let extent = self.layout.extent();
        self.address.wrapping_add_signed(extent.start)..self.address.wrapping_add_signed(extent.end)
    }

    /// The block that it lies in, however it came to be wrapped.
    pub(crate) fn block(&self) -> Option<Arc<Block>> {
        match &self.memory {
            Memory::Arena(block) => Some(block.clone()),
            Memory::Foreign(_) if self.layout.nbytes() > 0 => Block::containing(self.bytes()),
            _ => None,
        }
    }

    /// The block by which a send passes it on, unless that send must take a snapshot.
    #[inline]
    pub(crate) fn reference(&self, copy: bool) -> Option<Arc<Block>> {
        if copy && !Block::any_shared() { None } else { self.block().filter(|block| !copy || block.is_shared()) }
    }
}

impl std::fmt::Debug for Tensor {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "Tensor({:?}, {}, {})", self.layout.shape(), self.layout.dtype(), self.device)
    }
}
