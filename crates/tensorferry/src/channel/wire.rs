//! The encoding of items. Everything read is checked: it comes from other processes.
//!
//! An envelope is the number of items (u32), the length of the body (u64), the items and the
//! body. An item that needs a block uses the message's next one.

use smallvec::SmallVec;

use crate::arena::Stub;
use crate::tensor::{DType, Layout};
use crate::{Error, Result};

pub(super) const MALFORMED: Error = Error::Corrupt("a message is malformed");

const OPAQUE: u8 = u8::MAX;

/// The first byte of an item.
pub(super) mod tag {
    /// A layout and the packed elements.
    pub const INLINE: u8 = 0;
    /// A [`Placement`](super::Placement) in a block.
    pub const TENSOR: u8 = 1;
    pub const QUEUE: u8 = 2;
    pub const HANDLE: u8 = 3;
    /// A stub for a block of another group, then a tensor or a queue in that block.
    pub const TICKET: u8 = 4;
    /// The number of a shipment (u32) and a layout, for that shipment's next tensor. The shipments' blocks come first.
    pub const STAGED: u8 = 5;
}

/// Where and how a tensor lies in a block.
pub(super) struct Placement {
    pub offset: usize,
    pub shared: bool,
    pub read_only: bool,
}

/// Most encodings fit without an allocation.
pub(super) type Bytes = SmallVec<[u8; 256]>;

pub(super) trait Write {
    fn put(&mut self, bytes: &[u8]);

    #[inline]
    fn layout(&mut self, layout: &Layout) {
        let rank = layout.shape().len() as u8;
        match layout.dtype().to_dlpack() {
            Some((code, bits, lanes)) => self.put(&[code, bits, lanes as u8, rank]),
            None => self.put(&[&[OPAQUE][..], &(layout.dtype().size() as u32).to_ne_bytes(), &[rank]].concat()),
        }
        layout.shape().iter().for_each(|size| self.put(&size.to_ne_bytes()));
        layout.strides().iter().for_each(|stride| self.put(&stride.to_ne_bytes()));
    }

    fn tensor(&mut self, layout: &Layout, placement: Placement) {
        self.put(&[tag::TENSOR, placement.shared.into(), placement.read_only.into()]);
        self.put(&placement.offset.to_ne_bytes());
        self.layout(layout);
    }

    fn stub(&mut self, stub: Stub) {
        self.put(&[tag::TICKET]);
        self.put(&stub.group.to_ne_bytes());
        self.put(bytemuck::bytes_of(&[stub.bearer, stub.ticket, stub.serial, stub.block]));
    }
}

impl Write for Vec<u8> {
    fn put(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }
}

impl Write for Bytes {
    /// `extend_from_slice` is an insertion, which is too long to be inlined.
    #[inline(always)]
    fn put(&mut self, bytes: &[u8]) {
        let len = self.len();
        self.reserve(bytes.len());
        // SAFETY: there is room for them.
        unsafe {
            self.as_mut_ptr().add(len).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            self.set_len(len + bytes.len());
        }
    }
}

pub(super) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        // Not `ok_or`, which would make an error and drop it for every field.
        let Some(bytes) = self.0.split_off(..len) else { return Err(MALFORMED) };
        Ok(bytes)
    }

    #[inline]
    pub fn value<T: bytemuck::Pod>(&mut self) -> Result<T> {
        self.bytes(size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    #[inline(always)]
    fn values<T: bytemuck::Pod>(&mut self, count: u8) -> Result<SmallVec<[T; 4]>> {
        let bytes = self.bytes(usize::from(count) * size_of::<T>())?;
        Ok(bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect())
    }

    #[inline(always)]
    pub fn layout(&mut self) -> Result<Layout> {
        let dtype = match self.value()? {
            OPAQUE => Some(DType::Opaque(self.value()?)),
            code => DType::from_dlpack(code, self.value()?, self.value::<u8>()?.into()),
        };
        let (Some(dtype), rank) = (dtype, self.value()?) else { return Err(MALFORMED) };
        Layout::new(dtype, &self.values(rank)?, &self.values(rank)?).map_err(|_| MALFORMED)
    }

    /// What follows [`tag::TENSOR`].
    pub fn tensor(&mut self) -> Result<(Layout, Placement)> {
        let [shared, read_only] = self.value::<[u8; 2]>()?.map(|flag| flag != 0);
        let offset = self.value()?;
        Ok((self.layout()?, Placement { offset, shared, read_only }))
    }

    /// What follows [`tag::TICKET`].
    pub fn stub(&mut self) -> Result<Stub> {
        let (group, [bearer, ticket, serial, block]) = (self.value()?, self.value::<[u32; 4]>()?);
        Ok(Stub { group, bearer, ticket, serial, block })
    }
}
