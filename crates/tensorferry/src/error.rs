//! The crate's one error type.

use std::io;

use crate::os;

/// The result of any fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The call's [`Wait`](crate::Wait) ran out. Nothing was sent or taken.
    #[error("timed out")]
    Timeout,
    /// The caller's [`Runtime`](crate::Runtime) cancelled a wait. Nothing was sent or taken.
    #[error("interrupted: {0}")]
    Interrupted(Box<dyn std::error::Error + Send + Sync>),
    /// The budget, the machine or a GPU has no room. The text says who holds what.
    #[error("{0}")]
    OutOfMemory(String),
    /// An argument that cannot be honoured.
    #[error("{0}")]
    Invalid(String),
    /// The call needs the group's keeper, and this process has lost it.
    #[error(
        "this process has lost the keeper of its tensorferry group, which was killed or could not be reached at a fork; \
         tensors already held stay valid, and a new queue starts a new group"
    )]
    KeeperLost,
    /// A ticket that can no longer be opened.
    #[error("cannot open this shared handle: {0}")]
    TicketExpired(&'static str),
    /// The other end of a connection is not one that we may talk to.
    #[error("{0}")]
    Refused(String),
    /// The next message cannot be received by this process. It is still queued.
    #[error("the next message holds CUDA tensors that this process cannot open, so it stays in the queue: {cause}")]
    Undeliverable {
        /// What stood in the way.
        cause: Box<Error>,
        /// Names the message to [`Queue::discard`](crate::Queue::discard).
        receipt: Receipt,
    },
    /// A CUDA message was taken whose copy can never finish.
    #[error("a CUDA message was lost: its sender was killed, or hit a CUDA fault, before the copy finished")]
    MessageLost,
    /// Another writer publishes under this name.
    #[error("the name {0:?} is in use by another publication of this user; close that one, or choose another name")]
    NameInUse(String),
    /// Nobody publishes under this name.
    #[error("no process of this user publishes {0:?} on this machine; to wait for it, attach with a timeout")]
    UnknownName(String),
    /// There will be no newer version under this name from the writer that was attached to.
    #[error(
        "the writer of {0:?} has closed it or has died; its last version stays readable, and a new writer needs a new attach"
    )]
    PublisherGone(String),
    /// CUDA, or the GPU asked for, is out of this process's reach.
    #[error("{0}")]
    NoCuda(String),
    /// A driver call failed.
    #[error("{call} failed: {text} (CUDA error {code})")]
    Cuda {
        /// The driver function.
        call: &'static str,
        /// Its `CUresult`.
        code: i32,
        /// The driver's description.
        text: String,
    },
    /// Shared memory or a socket held something that no healthy member writes.
    #[error("corrupt shared state: {0}")]
    Corrupt(&'static str),
    /// A system call failed.
    #[error("cannot {action}: {source}")]
    Os {
        /// What was attempted.
        action: &'static str,
        /// What the system answered.
        source: io::Error,
    },
}

/// Identifies one message of one queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Receipt(pub(crate) u32);

/// What the user can do when the system will promise no more memory.
pub(crate) const COMMIT_REMEDY: &str =
    "Enlarge the paging file, or lower num_workers, prefetch_factor, batch_size or the queues' maxsize";

/// Names the action that a system error interrupted.
pub(crate) trait During<T> {
    fn during(self, action: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &'static str) -> Result<T> {
        self.map_err(|source| match source.into() {
            source if os::is_out_of_commit(&source) => {
                Error::OutOfMemory(format!("cannot {action}: {}. {COMMIT_REMEDY}", os::OUT_OF_COMMIT))
            }
            source => Error::Os { action, source },
        })
    }
}

/// Formats a byte count for an error message.
pub(crate) fn size(bytes: u64) -> String {
    match bytes {
        0..0x400 => format!("{bytes} B"),
        0x400..0x10_0000 => format!("{:.1} KiB", bytes as f64 / 1024.0),
        0x10_0000..0x4000_0000 => format!("{:.1} MiB", bytes as f64 / 1024f64.powi(2)),
        _ => format!("{:.1} GiB", bytes as f64 / 1024f64.powi(3)),
    }
}
