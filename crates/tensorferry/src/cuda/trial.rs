//! Running the two-process test of shared GPU memory.
//!
//! Both processes are helpers, so a driver that wipes memory or hangs can harm nothing of the user's.
//! The first one's output is the second one's input, and the second one prints the verdict.

use std::io::{self, Read};
use std::process::{Child, Stdio};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use super::{Gpu, transport};
use crate::{Result, Wait, os, testing};

/// Makes a helper process take part: `ROLE GPU PARENT`, with the GPU's index and the parent's id.
pub(crate) const VARIABLE: &str = "TENSORFERRY_TRIAL";
pub(crate) const SENDER: &str = "sender";
pub(crate) const PASSED: &str = "passed";
/// Enough for two contexts to be created on a busy machine.
const LIMIT: Duration = Duration::from_secs(30);

/// A helper, which is killed when dropped.
struct Helper(Option<Child>);

impl Helper {
    fn start(role: &str, gpu: &Gpu, input: Stdio) -> io::Result<(Self, std::process::ChildStdout)> {
        let mut command = os::helper_command()
            .ok_or_else(|| io::Error::other("this program is frozen, or has not called keeper::run_as_process"))?;
        command
            .env(VARIABLE, format!("{role} {} {}", gpu.index, std::process::id()))
            .env(transport::VARIABLE, "shared");
        let mut child = os::without_fork(|| command.stdin(input).stdout(Stdio::piped()).stderr(Stdio::null()).spawn())?;
        let output = child.stdout.take().expect("it is piped");
        Ok((Self(Some(child)), output))
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let mut child = self.0.take().expect("dropped once");
        let _ = child.kill();
        // One that is stuck in the driver may take any time to go.
        let _ = std::thread::Builder::new().spawn(move || child.wait());
    }
}

/// Whether the test passed, or why not. The outer error is the caller's own timeout or interrupt.
pub(super) fn run(gpu: &Gpu, wait: &Wait<'_>) -> Result<Result<(), String>> {
    let (verdict, verdicts) = channel();
    let started = wait.detached(|| {
        let (sender, between) = Helper::start(SENDER, gpu, Stdio::null())?;
        let (receiver, mut output) = Helper::start("receiver", gpu, between.into())?;
        std::thread::Builder::new().spawn(move || {
            let mut text = String::new();
            let _ = (output.read_to_string(&mut text), verdict.send(text));
        })?;
        io::Result::Ok([sender, receiver])
    });
    let _helpers = match started {
        Ok(helpers) => helpers,
        Err(error) => return Ok(Err(format!("cannot start its processes: {error}"))),
    };
    let (start, limit, mut verdicts) = (Instant::now(), testing::trial_limit().unwrap_or(LIMIT), verdicts);
    while start.elapsed() < limit {
        let (slice, verdicts) = (wait.slice()?, &mut verdicts);
        match wait.detached(move || verdicts.recv_timeout(slice)).as_deref().map(|text| text.lines().next_back()) {
            Err(RecvTimeoutError::Timeout) => {}
            Ok(Some(PASSED)) => return Ok(Ok(())),
            Ok(Some(why)) => return Ok(Err(why.into())),
            _ => return Ok(Err("one of its processes crashed".into())),
        }
    }
    Ok(Err(format!("it did not end within {limit:?}")))
}
