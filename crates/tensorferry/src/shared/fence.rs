//! The word by which a receiver learns that a sender's stream has finished its copies.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::MemberId;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum FenceState {
    Pending,
    /// Written by the sender's stream, or for a staged send by the sender.
    Passed,
    /// Written by the keeper or the sender, once the stream can no longer get there.
    Lost,
}

/// The contents of a block in the fence space. It serves one message, so streams may finish in any order.
#[repr(C)]
pub(crate) struct Fence {
    /// First, so that the block's address is the one that the stream writes to.
    state: AtomicU32,
    sender: AtomicU32,
    is_staged: AtomicU32,
}

impl Fence {
    pub fn arm(&self, sender: MemberId, is_staged: bool) {
        self.sender.store(sender, Relaxed);
        self.is_staged.store(is_staged.into(), Relaxed);
        self.set(FenceState::Pending);
    }

    /// Whether the tensors are in a host block, and a manifest of them follows this fence.
    pub fn is_staged(&self) -> bool {
        self.is_staged.load(Relaxed) != 0
    }

    pub fn set(&self, state: FenceState) {
        self.state.store(state as u32, Release);
    }

    pub fn state(&self) -> FenceState {
        let state = self.state.load(Acquire);
        [FenceState::Pending, FenceState::Passed]
            .into_iter()
            .find(|known| *known as u32 == state)
            .unwrap_or(FenceState::Lost)
    }

    /// Marks the fence lost if it still waits for `sender`, whose GPU work has ended.
    pub fn abandon(&self, sender: MemberId) {
        if self.sender.load(Relaxed) == sender {
            let _ = self.state.compare_exchange(FenceState::Pending as u32, FenceState::Lost as u32, Release, Relaxed);
        }
    }
}
