//! What is the same on every system.

use std::ffi::OsString;
use std::fmt::Display;
use std::io;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use super::Handle;

/// The side of a fork that a handler runs on.
#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(windows, expect(dead_code))]
pub(crate) enum Side {
    Parent,
    Child,
}

/// What to do once a fork has happened.
pub(crate) type AfterFork = Box<dyn FnOnce(Side)>;
pub(crate) type BeforeFork = fn() -> Option<AfterFork>;

/// A mutex that no other thread holds at the moment of a fork.
pub(crate) struct Guarded<T>(Mutex<T>);

impl<T> Guarded<T> {
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        super::without_fork(|| work(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner)))
    }
}

/// What a link had to give.
pub(crate) enum Received {
    Packet { len: usize, handle: Option<Handle> },
    Nothing,
    Closed,
}

/// The error for a connection with another user.
pub(crate) fn stranger(them: impl Display, me: impl Display) -> io::Error {
    let text = format!("the other end belongs to user {them}, and this process to user {me}");
    io::Error::new(io::ErrorKind::PermissionDenied, text)
}

/// A number that nobody can guess, and that no other call returns.
pub(crate) fn random() -> io::Result<u128> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(u128::from_le_bytes(bytes))
}

static HELPER: Guarded<Vec<OsString>> = Guarded::new(Vec::new());

pub(crate) fn set_helper_command(words: Vec<OsString>) {
    HELPER.with(|helper| *helper = words);
}

/// The command that starts one of our helper processes, if this program has one.
pub(crate) fn helper_command() -> Option<Command> {
    let words = HELPER.with(|words| words.clone());
    let mut command = Command::new(words.first()?);
    command.args(&words[1..]);
    Some(command)
}
