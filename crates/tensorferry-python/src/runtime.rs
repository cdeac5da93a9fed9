//! Living with the interpreter: the GIL, signals, and calls up into the Python package.

use std::any::Any;
use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PySet;
use tensorferry::{Error, Runtime, Wait};

use crate::errors::to_python;

/// A function or class of the Python package, imported on first use.
macro_rules! hook {
    ($py:expr, $module:literal, $name:literal) => {{
        // Not initialised under a lock: the import releases the GIL, and another thread may then fork.
        static HOOK: std::sync::OnceLock<Py<PyAny>> = std::sync::OnceLock::new();
        match HOOK.get() {
            Some(hook) => PyResult::Ok(hook.bind($py)),
            None => $py
                .import($module)
                .and_then(|module| module.getattr($name))
                .map(|hook| HOOK.get_or_init(|| hook.unbind()).bind($py)),
        }
    }};
}
pub(crate) use hook;

/// Releases the GIL to wait and to copy, and lets Ctrl-C end a wait.
pub struct Interpreter<'py>(pub Python<'py>);

impl Runtime for Interpreter<'_> {
    fn detach(&self, work: &mut (dyn FnMut() + Send)) {
        self.0.detach(work);
    }

    fn check_interrupt(&self) -> tensorferry::Result<()> {
        self.0.check_signals().map_err(|error| Error::Interrupted(error.into()))
    }
}

/// Calls of [`uncollected`] since the collector last had its turn. The GIL guards it.
static PAUSES: AtomicUsize = AtomicUsize::new(0);

/// Runs `make`, which must run no Python code, with no garbage collection. Python 3.11 would collect every few hundred
/// objects, and go through the whole heap when many survive, as those of a message being built do.
#[inline]
pub fn uncollected<T>(_py: Python<'_>, make: impl FnOnce() -> T) -> T {
    PAUSES.store(PAUSES.load(Relaxed) + 1, Relaxed);
    // SAFETY: the GIL is held.
    let was_enabled = unsafe { pyo3::ffi::PyGC_Disable() } != 0;
    let made = make();
    if was_enabled {
        // SAFETY: likewise.
        unsafe { pyo3::ffi::PyGC_Enable() };
    }
    made
}

/// Starts a collection if [`uncollected`] has put one off. Only an allocation does, and the user's loop may have none.
#[inline]
pub fn let_collector_run(py: Python<'_>) {
    if PAUSES.load(Relaxed) >= 32 {
        PAUSES.store(0, Relaxed);
        // Unlike lists, tuples and dicts, sets do not come from a free list.
        drop(PySet::empty(py));
    }
}

/// A timeout as Python gives it. One that is too long to count has no limit.
#[inline]
pub fn seconds(timeout: Option<f64>) -> PyResult<Option<Duration>> {
    match timeout {
        Some(seconds) if seconds.is_nan() => Err(PyValueError::new_err("timeout must be a number of seconds, not NaN")),
        seconds => Ok(seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok())),
    }
}

/// Makes a call into the core that may block for up to `timeout`.
#[inline]
pub fn within<T>(py: Python<'_>, timeout: Option<Duration>, call: impl FnOnce(&Wait<'_>) -> T) -> T {
    call(&Wait::new(timeout, &Interpreter(py)))
}

/// Makes a call into the core that has no time limit.
pub fn blocking<T>(py: Python<'_>, call: impl FnOnce(&Wait<'_>) -> tensorferry::Result<T>) -> PyResult<T> {
    within(py, None, call).map_err(|error| to_python(py, error))
}

/// What keeps foreign memory alive, if the core must.
pub type Owner = Option<Arc<dyn Any + Send + Sync>>;

/// Keeps a Python object alive on behalf of the core, which may let go of it on any thread.
pub fn keep_alive(object: &Bound<'_, PyAny>) -> Owner {
    Some(Arc::new((object.clone().unbind(), Collect)))
}

/// Without the GIL, PyO3 defers a release until its next call. Dropping this makes that call come soon.
struct Collect;

impl Drop for Collect {
    fn drop(&mut self) {
        static SCHEDULED: AtomicBool = AtomicBool::new(false);

        extern "C" fn collect(_: *mut c_void) -> c_int {
            SCHEDULED.store(false, SeqCst);
            Python::try_attach(|_| ());
            0
        }

        // SAFETY: neither function needs the GIL.
        if unsafe {
            !SCHEDULED.load(SeqCst)
                && pyo3::ffi::Py_IsInitialized() != 0
                && !SCHEDULED.swap(true, SeqCst)
                && pyo3::ffi::Py_AddPendingCall(Some(collect), std::ptr::null_mut()) != 0
        } {
            SCHEDULED.store(false, SeqCst);
        }
    }
}
