//! Blocks that user code can see, and finding one by an address inside it.

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};

use super::{Hold, Span, parking};
use crate::os::Guarded;

static BY_ADDRESS: Guarded<BTreeMap<usize, Weak<Block>>> = Guarded::new(BTreeMap::new());
/// How many blocks are shared on purpose. While none is, a plain send looks nothing up.
static SHARED: AtomicUsize = AtomicUsize::new(0);

/// A mapped block that backs tensors. Queued GPU work may read it, so dropping it may only park it.
pub(crate) struct Block {
    hold: ManuallyDrop<Hold>,
    pub span: Span,
    shared: AtomicBool,
    /// Whether user code has had a view of it that it does not own, and so may have queued GPU work on it.
    pub was_lent: AtomicBool,
}

impl Block {
    /// The process's one `Block` for this hold's block.
    pub fn expose(hold: Hold, span: Span) -> Arc<Self> {
        let mut hold = Some(hold);
        BY_ADDRESS.with(|blocks| {
            let entry = blocks.entry(span.address).or_default();
            entry.upgrade().unwrap_or_else(|| {
                let hold = ManuallyDrop::new(hold.take().expect("taken once"));
                let block = Arc::new(Self { hold, span, shared: false.into(), was_lent: false.into() });
                *entry = Arc::downgrade(&block);
                block
            })
        })
    }

    /// The block that `bytes` lie in.
    pub fn containing(bytes: Range<usize>) -> Option<Arc<Self>> {
        let block = BY_ADDRESS.with(|blocks| blocks.range(..=bytes.start).next_back()?.1.upgrade())?;
        (bytes.end <= block.span.address + block.span.len).then_some(block)
    }

    /// In a forked child, where a GPU's addresses may come to mean something else.
    pub(super) fn forget_gpus() {
        let is_on_gpu = |block: &Weak<Self>| block.upgrade().is_some_and(|block| block.span.gpu.is_some());
        BY_ADDRESS.with(|blocks| blocks.retain(|_, block| !is_on_gpu(block)));
    }

    pub fn any_shared() -> bool {
        SHARED.load(Relaxed) != 0
    }

    pub fn hold(&self) -> &Hold {
        &self.hold
    }

    /// Whether its tensors go by reference even in a send that copies.
    pub fn is_shared(&self) -> bool {
        self.shared.load(Relaxed)
    }

    pub fn share(&self) {
        if !self.shared.swap(true, Relaxed) {
            SHARED.fetch_add(1, Relaxed);
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        BY_ADDRESS.with(|blocks| {
            // The block may have been received again since its last tensor went.
            if blocks.get(&self.span.address).is_some_and(|entry| entry.strong_count() == 0) {
                blocks.remove(&self.span.address);
            }
        });
        if self.is_shared() {
            SHARED.fetch_sub(1, Relaxed);
        }
        // SAFETY: the field is not used again.
        let hold = unsafe { ManuallyDrop::take(&mut self.hold) };
        if self.span.gpu.is_some() || hold.is_pinned() {
            parking::park(hold, self.span.len);
        }
    }
}
