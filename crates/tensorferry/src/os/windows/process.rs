//! Starting the keeper, and the end of a process.

use std::ffi::OsStr;
use std::io;
use std::os::windows::ffi::OsStrExt;
use std::os::windows::io::AsRawHandle;
use std::process::Command;
use std::ptr::{null, null_mut};
use std::time::Duration;

use windows_sys::Win32::Foundation::ERROR_ACCESS_DENIED;
use windows_sys::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_BREAKAWAY_OK, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION, JobObjectExtendedLimitInformation, SetInformationJobObject,
};
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT, GetModuleHandleExW,
    GetModuleHandleW,
};
use windows_sys::Win32::System::Threading::{
    CREATE_BREAKAWAY_FROM_JOB, CREATE_NEW_PROCESS_GROUP, CreateProcessW, DETACHED_PROCESS, GetCurrentProcess, INFINITE,
    OpenProcess, PROCESS_INFORMATION, PROCESS_QUERY_LIMITED_INFORMATION, PROCESS_SET_QUOTA, PROCESS_SYNCHRONIZE,
    PROCESS_TERMINATE, STARTUPINFOW, TerminateProcess, WaitForSingleObject,
};

use super::{Handle, Link, Listener, Pollable, check, is, own, wait_for_any};
use crate::os::Guarded;

pub(super) fn open(pid: u32, access: u32) -> io::Result<Handle> {
    // SAFETY: the handle is new.
    unsafe { own(OpenProcess(access, 0, pid)) }
}

/// Runs `command`, which must call [`become_daemon`], and returns a link to it.
///
/// It has no console and inherits no handle, which `Command` cannot arrange. It leaves this
/// process's job if the job allows that.
pub(crate) fn start_daemon(command: &mut Command) -> io::Result<Link> {
    let name = format!("tensorferry.{:032x}", crate::os::random()?);
    let listener = Listener::bind(&name)?;
    let words = std::iter::once(command.get_program()).chain(command.get_args()).chain([name.as_ref()]);
    let line = command_line(words);
    let start = |flags: u32| {
        let startup = STARTUPINFOW { cb: size_of::<STARTUPINFOW>() as u32, ..Default::default() };
        let (mut line, mut started) = (line.clone(), PROCESS_INFORMATION::default());
        let (line, flags) = (line.as_mut_ptr(), flags | DETACHED_PROCESS | CREATE_NEW_PROCESS_GROUP);
        // SAFETY: the pointers are valid, and the two handles are new.
        unsafe {
            check(CreateProcessW(null(), line, null(), null(), 0, flags, null(), null(), &startup, &mut started))?;
            own(started.hThread).and(own(started.hProcess))
        }
    };
    let process = match start(CREATE_BREAKAWAY_FROM_JOB) {
        Err(error) if is(&error, ERROR_ACCESS_DENIED) => start(0),
        started => started,
    }?;
    loop {
        match wait_for_any(&[listener.source(), process.source()], Duration::from_secs(3600))[..] {
            [true, _] => return listener.accept(),
            [_, true] => return Err(io::Error::other(format!("{:?} ended too soon", command.get_program()))),
            _ => {}
        }
    }
}

/// Quotes each word so that the C runtime reads it back as it is.
fn command_line<'a>(words: impl Iterator<Item = &'a OsStr>) -> Vec<u16> {
    let ([quote, backslash, space], mut line) = ([b'"', b'\\', b' '].map(u16::from), Vec::new());
    // Backslashes are special only before a quote.
    let double_backslashes = |line: &mut Vec<u16>| {
        let count = line.iter().rev().take_while(|unit| **unit == backslash).count();
        line.extend(std::iter::repeat_n(backslash, count));
    };
    for word in words {
        line.push(quote);
        for unit in word.encode_wide() {
            if unit == quote {
                double_backslashes(&mut line);
                line.push(backslash);
            }
            line.push(unit);
        }
        double_backslashes(&mut line);
        line.extend([quote, space]);
    }
    line.push(0);
    line
}

/// Cuts every tie to the process that called [`start_daemon`], except the link to it.
///
/// # Safety
/// None is needed here; other systems need a process that has done nothing else.
pub(crate) unsafe fn become_daemon() -> io::Result<Link> {
    // A process's directory cannot be deleted.
    let _ = std::env::current_exe().map(|program| program.ancestors().last().map(std::env::set_current_dir));
    Link::connect(&std::env::args_os().next_back().unwrap_or_default().to_string_lossy())
}

/// Nothing stands for a process's mappings here: its handles close only when its threads have stopped.
pub(crate) enum Presence {}

impl Presence {
    pub fn new() -> io::Result<(Self, Handle)> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn lasts(_handle: &Handle) -> bool {
        false
    }
}

/// A handle that becomes ready when this process is wholly gone, its GPU work included.
pub(crate) fn exit_watch() -> io::Result<Handle> {
    open(std::process::id(), PROCESS_SYNCHRONIZE | PROCESS_QUERY_LIMITED_INFORMATION)
}

/// Ends this process, whatever it is doing, as soon as the process `pid` has ended.
pub fn die_with(pid: u32) -> io::Result<()> {
    let watch = open(pid, PROCESS_SYNCHRONIZE)?;
    // SAFETY: the handle is open, and neither call has other preconditions.
    std::thread::Builder::new().name("tensorferry".into()).spawn(move || unsafe {
        WaitForSingleObject(watch.as_raw_handle(), INFINITE);
        TerminateProcess(GetCurrentProcess(), 1);
    })?;
    Ok(())
}

/// Has the system end the process `pid`, and those that it starts, when this one ends.
pub fn tether(pid: u32) -> io::Result<()> {
    static JOB: Guarded<Option<Handle>> = Guarded::new(None);
    let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
    // A keeper that a worker starts must be able to leave.
    limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | JOB_OBJECT_LIMIT_BREAKAWAY_OK;
    let process = open(pid, PROCESS_SET_QUOTA | PROCESS_TERMINATE)?;
    // SAFETY: the handles are open, and the limits have the type and the size that are stated.
    JOB.with(|job| unsafe {
        let job = match job {
            Some(job) => job,
            None => {
                let (new, size) = (own(CreateJobObjectW(null(), null()))?, size_of_val(&limits) as u32);
                let class = JobObjectExtendedLimitInformation;
                check(SetInformationJobObject(new.as_raw_handle(), class, (&raw const limits).cast(), size))?;
                job.insert(new)
            }
        };
        check(AssignProcessToJobObject(job.as_raw_handle(), process.as_raw_handle()))
    })
}

/// In a DLL this does nothing, as the handler would run after the system has ended every other thread.
pub(crate) fn at_exit(handler: extern "C" fn()) {
    unsafe extern "C" {
        fn atexit(handler: extern "C" fn()) -> i32;
    }
    let (flags, mut module) =
        (GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT, null_mut());
    // SAFETY: the output is valid for a write, and the handler lives as long as the process.
    unsafe {
        if GetModuleHandleExW(flags, handler as *const u16, &mut module) != 0 && module == GetModuleHandleW(null()) {
            atexit(handler);
        }
    }
}

#[cfg(feature = "testing")]
pub(crate) fn halt(stop: bool) {
    use windows_sys::Win32::System::Threading::{GetCurrentThread, SuspendThread};
    // SAFETY: neither call has preconditions.
    unsafe {
        if stop {
            SuspendThread(GetCurrentThread());
        } else {
            TerminateProcess(GetCurrentProcess(), 9);
        }
    }
}

/// How many threads of this process can run at once.
pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_stay_text_on_a_command_line() {
        let line = command_line([r"C:\a b\", r#"say "x\" \\y"#, ""].into_iter().map(OsStr::new));
        assert_eq!(String::from_utf16_lossy(&line), concat!(r#""C:\a b\\" "say \"x\\\" \\y" "" "#, "\0"));
    }
}
