//! Values that a forked child lets go of at once, because it can never use them and they hold much memory.

use std::sync::{Arc, Weak};

use crate::os::Guarded;

trait Clear: Send + Sync {
    fn clear(&self);
}

impl<T: Send> Clear for Guarded<Option<T>> {
    fn clear(&self) {
        drop(self.with(Option::take));
    }
}

static ALL: Guarded<Vec<Weak<dyn Clear>>> = Guarded::new(Vec::new());

pub(crate) struct Uninherited<T>(Arc<Guarded<Option<T>>>);

impl<T: Send + 'static> Uninherited<T> {
    pub fn new(value: T) -> Self {
        let cell = Arc::new(Guarded::new(Some(value)));
        ALL.with(|all| {
            all.retain(|cell| cell.strong_count() > 0);
            all.push(Arc::downgrade(&cell) as _);
        });
        Self(cell)
    }

    /// Nothing in a forked child. A fork waits for `work`, so that must be brief.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.0.with(|value| value.as_mut().map(work))
    }
}

/// In a forked child.
pub(super) fn clear() {
    ALL.with(std::mem::take).iter().filter_map(Weak::upgrade).for_each(|cell| cell.clear());
}
