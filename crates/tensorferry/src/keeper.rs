//! Where a group's keeper runs.
//!
//! By default it is a thread of the process that starts the group. That needs no set-up, but the
//! group then loses its keeper when that process ends. A program whose children may outlive it
//! calls [`run_as_process`] first thing in `main`, as does one that shares GPU memory on Windows or WSL2:
//!
//! ```no_run
//! fn main() -> tensorferry::Result<()> {
//!     tensorferry::keeper::run_as_process()?;
//!     // ...
//! #   Ok(())
//! }
//! ```

use std::ffi::OsString;

use crate::error::During;
use crate::{Result, cuda, group, os, trial};

const ARGUMENT: &str = "--tensorferry-keeper";

/// Makes keepers run as separate processes, by starting this program again with a private
/// argument. In a process started that way, this call is the keeper and never returns, so it must
/// come before anything that opens a file or starts a thread.
pub fn run_as_process() -> Result<()> {
    if std::env::args_os().nth(1).is_some_and(|argument| argument == ARGUMENT) {
        // SAFETY: this is the start of `main`, as documented.
        unsafe { main() }
    }
    set_command([std::env::current_exe().during("find this program")?.into(), ARGUMENT.into()]);
    Ok(())
}

/// Makes keepers run as separate processes, started by this program and arguments, which must
/// lead to a call of [`main`].
pub fn set_command(words: impl IntoIterator<Item = OsString>) {
    os::set_helper_command(words.into_iter().collect());
}

/// Is the keeper, or a part in the test of shared GPU memory, in a process started by the command given to [`set_command`].
///
/// # Safety
/// The process must have one thread. Its open files are closed.
pub unsafe fn main() -> ! {
    if let Ok(role) = std::env::var(cuda::trial::VARIABLE) {
        trial::play(&role);
        std::process::exit(0);
    }
    crate::testing::arm_keeper();
    // SAFETY: the caller's promise.
    let served = unsafe { os::become_daemon() }.during("detach the keeper").and_then(group::serve);
    if let Err(error) = &served {
        eprintln!("tensorferry's keeper failed: {error}");
    }
    std::process::exit(served.is_err().into())
}
