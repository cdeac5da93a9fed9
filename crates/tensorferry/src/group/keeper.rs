//! Where a group's keeper runs.
//!
//! By default it is a thread of the process that starts the group. That needs no set-up, but the
//! group then loses its keeper when that process ends. A program whose children may outlive it
//! calls [`run_as_process`] first thing in `main`:
//!
//! ```no_run
//! fn main() -> tensorferry::Result<()> {
//!     tensorferry::keeper::run_as_process()?;
//!     // ...
//! #   Ok(())
//! }
//! ```

use std::ffi::OsString;
use std::process::Command;

use crate::error::During;
use crate::os::{self, Guarded, Link};
use crate::{Result, group::server};

const ARGUMENT: &str = "--tensorferry-keeper";

static COMMAND: Guarded<Vec<OsString>> = Guarded::new(Vec::new());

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
    let words = words.into_iter().collect();
    COMMAND.with(|command| *command = words);
}

/// Is the keeper, in a process started by the command given to [`set_command`].
///
/// # Safety
/// The process must have one thread. Its open files are closed.
pub unsafe fn main() -> ! {
    crate::testing::arm_keeper();
    // SAFETY: the caller's promise.
    let served = unsafe { os::become_daemon() }.during("detach the keeper").and_then(server::serve);
    if let Err(error) = &served {
        eprintln!("tensorferry's keeper failed: {error}");
    }
    std::process::exit(served.is_err().into())
}

/// Starts a keeper, and returns the founder's connection to it.
pub(super) fn start() -> Result<Link> {
    let started = match COMMAND.with(|command| command.clone()).split_first() {
        Some((program, arguments)) => os::start_daemon(Command::new(program).args(arguments)),
        None => Link::pair().and_then(|(near, far)| {
            std::thread::Builder::new().name("tensorferry".into()).spawn(|| server::serve(far))?;
            Ok(near)
        }),
    };
    started.during("start the group's keeper")
}
