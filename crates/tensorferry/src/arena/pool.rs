//! GPU memory for another library's allocator to divide, so that its tensors are born shareable.
//!
//! That allocator reuses a tensor's bytes without telling us. So a send lends a slice of the block,
//! and keeps the tensor's storage alive for as long as anyone refers to that slice.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::{Block, Group, Hold, Ledger, loans, parking, table_full};
use crate::cuda::Gpu;
use crate::os::Guarded;
use crate::shared::UNIT;
use crate::{Result, Wait};

/// By address: each block, and its length.
static BLOCKS: Guarded<BTreeMap<usize, (Hold, usize)>> = Guarded::new(BTreeMap::new());
static EVER_USED: AtomicBool = AtomicBool::new(false);

/// Allocates `len` bytes on GPU `index`, and returns their address.
pub fn allocate(index: u32, len: usize, wait: &Wait<'_>) -> Result<usize> {
    let group = Group::home(wait)?;
    group.require_sharing(index, wait)?;
    let (hold, span) = group.allocate_on(Some(Gpu::by_index(index)?), len, wait)?.into_parts();
    EVER_USED.store(true, Relaxed);
    BLOCKS.with(|blocks| blocks.insert(span.address, (hold, span.len)));
    Ok(span.address)
}

/// Gives back what [`allocate`] returned. It is reused once queued work and other processes are done with it.
pub fn free(address: usize) {
    if let Some((hold, len)) = BLOCKS.with(|blocks| blocks.remove(&address)) {
        parking::park(hold, len);
    }
}

/// Whether [`allocate`] has ever been called.
pub fn is_in_use() -> bool {
    EVER_USED.load(Relaxed)
}

/// A shared block for `bytes`, if they lie in the pool. `storage` must keep the allocator from reusing them.
pub(crate) fn lend(bytes: Range<usize>, storage: Box<dyn Any + Send>, wait: &Wait<'_>) -> Result<Option<Arc<Block>>> {
    let whole = BLOCKS.with(|blocks| {
        let (start, (hold, len)) = blocks.range(..=bytes.start).next_back()?;
        (!bytes.is_empty() && bytes.end <= start + len).then(|| (*start, hold.clone()))
    });
    let Some((start, whole)) = whole else { return Ok(None) };
    if let Some(lent) = Block::containing(bytes.clone()) {
        return Ok(Some(lent));
    }
    let (group, units) =
        (&whole.group, ((bytes.start - start) / UNIT) as u32..(bytes.end - start).div_ceil(UNIT) as u32);
    let slice = group.retry(wait, || {
        Ledger::with(|ledger| {
            let (seat, tx) = (group.member.seat()?, group.try_begin()?);
            let id = tx.slice(seat, whole.id, units.clone()).map_err(table_full)?;
            tx.commit();
            Ok(ledger.adopt(group, id))
        })
    })?;
    loans::lend(&slice, storage);
    let span = slice.span(wait)?;
    let block = Block::expose(slice, span);
    block.share();
    Ok(Some(block))
}
