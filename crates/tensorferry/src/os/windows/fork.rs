//! Windows has no fork, so there is nothing to guard against.

use crate::os::BeforeFork;

pub(crate) fn without_fork<R>(work: impl FnOnce() -> R) -> R {
    work()
}

pub(crate) fn on_fork(_before: BeforeFork) {}

pub(crate) fn fork_depth() -> u32 {
    0
}
