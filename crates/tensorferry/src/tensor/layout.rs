//! Where a tensor's elements lie, relative to its first.

use std::ops::Range;

use smallvec::SmallVec;

use super::DType;
use crate::{Error, Result};

/// Four times what NumPy allows.
pub(crate) const MAX_RANK: usize = u8::MAX as usize;

pub(super) type Dims<T> = SmallVec<[T; 4]>;

/// An element type, a shape and strides in bytes, checked so that no offset overflows.
#[derive(PartialEq, Eq, Hash, Debug)]
pub struct Layout {
    dtype: DType,
    shape: Dims<usize>,
    strides: Dims<isize>,
    nbytes: usize,
    extent: Range<isize>,
}

impl Clone for Layout {
    /// The derived one would copy the dimensions one by one.
    #[inline]
    fn clone(&self) -> Self {
        Self {
            shape: Dims::from_slice(&self.shape),
            strides: Dims::from_slice(&self.strides),
            extent: self.extent(),
            ..*self
        }
    }
}

impl Layout {
    /// A layout with any strides, in bytes.
    #[inline(always)]
    pub fn new(dtype: DType, shape: &[usize], strides: &[isize]) -> Result<Self> {
        if shape.len() != strides.len() || shape.len() > MAX_RANK {
            let (dims, strides) = (shape.len(), strides.len());
            return Err(Error::Invalid(format!(
                "a tensor has at most {MAX_RANK} dimensions and one stride for each, not {dims} and {strides}"
            )));
        }
        let overflow = || {
            Error::Invalid(format!(
                "the size of a {dtype} tensor of shape {shape:?} overflows, with strides {strides:?} bytes"
            ))
        };
        let item = dtype.size() as isize;
        // Empty dimensions count as one, as they do in the strides of a packed copy.
        let bulk = shape
            .iter()
            .try_fold(item.max(1), |bulk, size| bulk.checked_mul(isize::try_from(*size).ok()?.max(1)))
            .ok_or_else(overflow)?;
        let nbytes = if item == 0 || shape.contains(&0) { 0 } else { bulk as usize };
        let widen =
            |extent: Range<isize>, (size, stride): (&usize, &isize)| match (*size as isize - 1).checked_mul(*stride)? {
                reach @ ..0 => Some(extent.start.checked_add(reach)?..extent.end),
                reach => Some(extent.start..extent.end.checked_add(reach)?),
            };
        let extent =
            if nbytes == 0 { 0..0 } else { shape.iter().zip(strides).try_fold(0..item, widen).ok_or_else(overflow)? };
        Ok(Self { dtype, shape: Dims::from_slice(shape), strides: Dims::from_slice(strides), nbytes, extent })
    }

    /// The row-major layout.
    pub fn contiguous(dtype: DType, shape: &[usize]) -> Result<Self> {
        let zeros: Dims<isize> = smallvec::smallvec![0; shape.len()];
        Ok(Self::new(dtype, shape, &zeros)?.packed_in(0..shape.len()))
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The bytes from one element to the next, in each dimension.
    pub fn strides(&self) -> &[isize] {
        &self.strides
    }

    /// The bytes in all the elements.
    pub fn nbytes(&self) -> usize {
        self.nbytes
    }

    /// The offsets of the bytes that the elements span.
    pub fn extent(&self) -> Range<isize> {
        self.extent.clone()
    }

    /// Whether the elements are in row-major order with no gaps.
    pub fn is_contiguous(&self) -> bool {
        self.is_packed_in(0..self.shape.len())
    }

    /// The layout of a copy: no gaps, no overlaps, and the dimensions in the same order in memory.
    pub fn packed(&self) -> Self {
        if self.is_contiguous() {
            return self.clone();
        }
        let order = self.memory_order();
        if self.is_packed_in(order.iter().copied()) { self.clone() } else { self.packed_in(order.into_iter()) }
    }

    /// The dimensions, outermost first. Those whose strides say nothing keep their places.
    pub(super) fn memory_order(&self) -> Dims<usize> {
        let is_telling = |dim: &usize| self.shape[*dim] > 1 && self.strides[*dim] != 0;
        let mut sorted: Dims<usize> = (0..self.shape.len()).filter(is_telling).collect();
        sorted.sort_by_key(|dim| std::cmp::Reverse(self.strides[*dim].unsigned_abs()));
        let mut sorted = sorted.into_iter();
        (0..self.shape.len()).map(|dim| if is_telling(&dim) { sorted.next().unwrap_or(dim) } else { dim }).collect()
    }

    /// Each dimension of `order` with its stride in a packed layout, innermost first.
    fn packing(&self, order: impl DoubleEndedIterator<Item = usize>) -> impl Iterator<Item = (usize, isize)> {
        order.rev().scan(self.dtype.size() as isize, |stride, dim| {
            Some((dim, std::mem::replace(stride, *stride * self.shape[dim].max(1) as isize)))
        })
    }

    fn is_packed_in(&self, order: impl DoubleEndedIterator<Item = usize>) -> bool {
        self.packing(order).all(|(dim, stride)| {
            self.strides[dim] == stride || (self.strides[dim] >= 0 && (self.shape[dim] == 1 || self.nbytes == 0))
        })
    }

    fn packed_in(&self, order: impl DoubleEndedIterator<Item = usize>) -> Self {
        let mut packed = Self { extent: 0..self.nbytes as isize, ..self.clone() };
        self.packing(order).for_each(|(dim, stride)| packed.strides[dim] = stride);
        packed
    }
}
