//! Starting the keeper, and the end of a process.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{self, PidfdFlags, Resource, Rlimit};

use super::{Handle, Link, Pollable};

/// Runs `command`, which must call [`become_daemon`], and returns a link to it.
pub(crate) fn start_daemon(command: &mut Command) -> io::Result<Link> {
    let (near, mut child) = super::without_fork(|| {
        let (near, far) = Link::pair()?;
        command.stdin(far.into_handle()).stdout(Stdio::null()).stderr(Stdio::inherit()).process_group(0);
        let child = command.spawn();
        command.stdin(Stdio::null());
        io::Result::Ok((near, child?))
    })?;
    // The wait itself fails in a program that ignores SIGCHLD. A failed start then shows on the link.
    match child.wait() {
        Ok(status) if !status.success() => {
            Err(io::Error::other(format!("{:?} ended with {status}", command.get_program())))
        }
        _ => Ok(near),
    }
}

/// Cuts every tie to the process that called [`start_daemon`], except the link to it.
///
/// # Safety
/// The process must have one thread, and no owner of a descriptor other than the standard three.
pub(crate) unsafe fn become_daemon() -> io::Result<Link> {
    // SAFETY: with one thread, the child may go on as usual. The parent leaves at once.
    match unsafe { libc::fork() } {
        -1 => return Err(io::Error::last_os_error()),
        0 => {}
        // SAFETY: `_exit` has no preconditions.
        _ => unsafe { libc::_exit(0) },
    }
    process::setsid()?;
    process::chdir("/")?;
    let _ = rustix::thread::set_name(c"tensorferry");
    let files = process::getrlimit(Resource::Nofile).maximum;
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files });
    let inherited: Vec<i32> = std::fs::read_dir("/proc/self/fd")?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect();
    for fd in inherited.into_iter().filter(|fd| *fd > 2) {
        // SAFETY: nothing owns it. The listing's own descriptor is closed already, which is harmless.
        unsafe { libc::close(fd) };
    }
    let link = Link::from_handle(io::stdin().source().try_clone_to_owned()?)?;
    let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stderr(&null)?;
    std::mem::forget(null);
    Ok(link)
}

/// A handle that becomes readable when this process is wholly gone, its GPU work included.
pub(crate) fn exit_watch() -> io::Result<Handle> {
    Ok(process::pidfd_open(process::getpid(), PidfdFlags::empty())?)
}

/// Ends this process, whatever it is doing, as soon as the process `pid` has ended.
pub fn die_with(pid: u32) -> io::Result<()> {
    let pid = process::Pid::from_raw(pid as i32).ok_or(io::ErrorKind::InvalidInput)?;
    let watch = process::pidfd_open(pid, PidfdFlags::empty())?;
    std::thread::Builder::new().name("tensorferry".into()).spawn(move || {
        while super::wait_for_any(&[watch.source()], Duration::from_secs(3600)) == [false] {}
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(1) }
    })?;
    Ok(())
}

/// On Windows, has the system end the process `pid` when this one ends. Here [`die_with`] is all there is.
pub fn tether(_pid: u32) -> io::Result<()> {
    Ok(())
}

pub(crate) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler lives as long as the process.
    unsafe { libc::atexit(handler) };
}

#[cfg(feature = "testing")]
pub(crate) fn halt(stop: bool) {
    let _ = process::kill_process(process::getpid(), if stop { process::Signal::STOP } else { process::Signal::KILL });
}

/// How many threads of this process can run at once.
pub(crate) fn cores() -> usize {
    rustix::thread::sched_getaffinity(None).map_or(1, |cores| cores.count() as usize)
}
