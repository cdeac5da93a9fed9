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

pub(super) trait Write {
    fn layout(&mut self, layout: &Layout);
    fn tensor(&mut self, layout: &Layout, placement: Placement);
    fn stub(&mut self, stub: Stub);
}

impl Write for Vec<u8> {
    fn layout(&mut self, layout: &Layout) {
        match layout.dtype().to_dlpack() {
            Some((code, bits, lanes)) => self.extend([code, bits, lanes as u8]),
            None => self.extend([OPAQUE].into_iter().chain((layout.dtype().size() as u32).to_ne_bytes())),
        }
        self.push(layout.shape().len() as u8);
        self.extend_from_slice(bytemuck::cast_slice(layout.shape()));
        self.extend_from_slice(bytemuck::cast_slice(layout.strides()));
    }

    fn tensor(&mut self, layout: &Layout, placement: Placement) {
        self.extend([tag::TENSOR, placement.shared.into(), placement.read_only.into()]);
        self.extend(placement.offset.to_ne_bytes());
        self.layout(layout);
    }

    fn stub(&mut self, stub: Stub) {
        self.push(tag::TICKET);
        self.extend(stub.group.to_ne_bytes());
        self.extend_from_slice(bytemuck::bytes_of(&[stub.bearer, stub.ticket, stub.serial, stub.block]));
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

    #[inline]
    fn values<T: bytemuck::Pod>(&mut self, count: u8) -> Result<SmallVec<[T; 4]>> {
        let mut values = SmallVec::from_elem(T::zeroed(), count.into());
        bytemuck::cast_slice_mut(&mut values).copy_from_slice(self.bytes(usize::from(count) * size_of::<T>())?);
        Ok(values)
    }

    pub fn layout(&mut self) -> Result<Layout> {
        let dtype = match self.value()? {
            OPAQUE => DType::Opaque(self.value()?),
            code => DType::from_dlpack(code, self.value()?, self.value::<u8>()?.into()).ok_or(MALFORMED)?,
        };
        let rank = self.value()?;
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
