//! Loading the driver, and turning its statuses into errors.

use std::ffi::CStr;
use std::sync::OnceLock;

use super::Gpu;
use super::table::{self, Status, Table};
use crate::{Error, Result, os};

const FORKED: &str =
    "CUDA cannot be used in a process forked after CUDA was initialised; start it with 'spawn' or 'forkserver'";

/// Calls a driver function, in an `unsafe` block, and names it in the error.
macro_rules! call {
    ($table:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $table.check(stringify!($name), ($table.$name)($($argument),*))
    };
}
pub(super) use call;

pub(super) struct Driver {
    pub gpus: Vec<Gpu>,
    fork_depth: u32,
}

static DRIVER: OnceLock<Result<Driver, String>> = OnceLock::new();

impl Driver {
    /// Initialises the driver, which creates no context.
    pub fn get() -> Result<&'static Self> {
        match DRIVER.get().unwrap_or_else(|| os::without_fork(|| DRIVER.get_or_init(Self::load))) {
            Ok(driver) if driver.fork_depth == os::fork_depth() => Ok(driver),
            Ok(_) => Err(Error::NoCuda(FORKED.into())),
            Err(why) => Err(Error::NoCuda(why.clone())),
        }
    }

    /// The driver, if this process has used it.
    pub fn in_use() -> Option<&'static Self> {
        DRIVER.get()?.as_ref().ok().filter(|driver| driver.fork_depth == os::fork_depth())
    }

    /// The driver, if anyone in this process has initialised it. Otherwise the process can still fork and use CUDA.
    pub fn if_initialised() -> Option<&'static Self> {
        Self::in_use().or_else(|| {
            let (table, mut count) = (table().ok()?, 0);
            // SAFETY: `count` is valid for a write.
            unsafe { call!(table, cuDeviceGetCount(&mut count)) }.and_then(|()| Self::get()).ok()
        })
    }

    fn load() -> Result<Self, String> {
        let table = table()?;
        let mut count = 0;
        // SAFETY: `count` is valid for a write.
        let started = unsafe { call!(table, cuInit(0)).and_then(|()| call!(table, cuDeviceGetCount(&mut count))) };
        match started.and_then(|()| (0..count).map(|index| Gpu::new(table, index)).collect()) {
            Ok(gpus) => Ok(Self { gpus, fork_depth: os::fork_depth() }),
            Err(Error::Cuda { code: table::ERROR_NOT_INITIALIZED, .. }) => Err(FORKED.into()),
            Err(error) => Err(format!("this process can use no GPU: {error}")),
        }
    }
}

/// Loads the library, which does nothing else.
fn table() -> Result<&'static Table, String> {
    static TABLE: OnceLock<Result<Table, String>> = OnceLock::new();
    let load = || {
        let path = std::env::var_os("TENSORFERRY_CUDA_DRIVER").unwrap_or(os::CUDA_DRIVER.into());
        // SAFETY: the library is the driver, and is leaked so that the table stays valid.
        unsafe { libloading::Library::new(&path).and_then(|library| Table::load(Box::leak(Box::new(library)))) }
            .map_err(|error| {
                let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
                format!("this process has no usable CUDA driver: {cause}")
            })
    };
    os::without_fork(|| TABLE.get_or_init(load)).as_ref().map_err(String::clone)
}

impl Table {
    pub fn check(&self, call: &'static str, code: Status) -> Result<()> {
        if code == table::SUCCESS {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: the driver stores a static string, or leaves the pointer null.
        let text = unsafe {
            (self.cuGetErrorString)(code, &mut text);
            if text.is_null() { "unknown error".into() } else { CStr::from_ptr(text).to_string_lossy().into_owned() }
        };
        Err(Error::Cuda { call, code, text })
    }
}
