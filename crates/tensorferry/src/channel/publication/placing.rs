//! Where a version's tensors lie in its parts. Tensors that share memory go on sharing it.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::super::wire::Write;
use crate::Result;
use crate::shared::UNIT;
use crate::tensor::{DType, Device, Layout, Tensor};

/// Views of one memory keep their addresses' remainders by this, and so their elements' alignment.
const PHASE: usize = 16;

/// What goes in one part.
pub(super) struct Contents {
    pub device: Device,
    pub len: usize,
    /// Each source, its layout there and its offset, in order of offset.
    pub copies: Vec<(Tensor, Layout, usize)>,
}

impl Contents {
    fn add(&mut self, source: Tensor, phase: usize) -> (usize, Layout) {
        let (offset, packed) = (self.len.next_multiple_of(UNIT) + phase, source.layout().packed());
        self.len = offset.saturating_add(packed.nbytes()).min(isize::MAX as usize);
        self.copies.push((source, packed.clone(), offset));
        (offset, packed)
    }
}

/// The parts for `tensors`, and the manifest.
pub(super) fn place(tensors: &[&Tensor], body: &[u8]) -> Result<(Vec<Contents>, Vec<u8>)> {
    let (mut parts, mut places) = (Vec::<Contents>::new(), vec![None; tensors.len()]);
    let mut order: Vec<_> =
        tensors.iter().enumerate().map(|(index, tensor)| (tensor.device(), tensor.bytes(), index)).collect();
    order.sort_unstable_by_key(|(device, bytes, _)| (*device, bytes.is_empty(), bytes.start));
    let mut rest = &order[..];
    while let Some((device, first, _)) = rest.first() {
        // A family is a run of tensors whose bytes overlap.
        let mut span: Range<usize> = first.clone();
        let is_related = |(other, bytes, _): &&(Device, Range<usize>, usize)| {
            let overlaps = other == device && bytes.start < span.end && !bytes.is_empty();
            overlaps.then(|| span.end = span.end.max(bytes.end)).is_some()
        };
        let family = rest.split_off(..1 + rest[1..].iter().take_while(is_related).count()).expect("they were counted");
        if parts.last().is_none_or(|part| part.device != *device) {
            parts.push(Contents { device: *device, len: 0, copies: Vec::new() });
        }
        let (number, members) = (parts.len() - 1, || family.iter().map(|(.., index)| (*index, tensors[*index])));
        let part = &mut parts[number];
        let total = members().map(|(_, tensor)| tensor.layout().nbytes()).fold(0, usize::saturating_add);
        let has_no_negative_strides = || members().all(|(_, tensor)| tensor.layout().extent().start == 0);
        if family.len() == 1 {
            places[family[0].2] = Some((number, part.add(tensors[family[0].2].clone(), 0)));
        } else if span.len() <= total && has_no_negative_strides() {
            let whole = tensors[family[0].2].reaching(span.start, Layout::contiguous(DType::UInt8, &[span.len()])?);
            let (start, _) = part.add(whole, span.start % PHASE);
            for (index, tensor) in members() {
                places[index] =
                    Some((number, (start + (tensor.data_ptr() as usize - span.start), tensor.layout().clone())));
            }
        } else {
            // Most of the span is in none of them, so only the same view twice is stored once.
            let mut stored = FxHashMap::default();
            for (index, tensor) in members() {
                let place =
                    stored.entry((tensor.data_ptr(), tensor.layout())).or_insert_with(|| part.add(tensor.clone(), 0));
                places[index] = Some((number, place.clone()));
            }
        }
    }
    let mut manifest = tensors.len().to_ne_bytes().to_vec();
    for (part, (offset, layout)) in places.into_iter().flatten() {
        manifest.extend_from_slice(bytemuck::bytes_of(&[part, offset]));
        manifest.layout(&layout);
    }
    manifest.extend_from_slice(body);
    Ok((parts, manifest))
}
