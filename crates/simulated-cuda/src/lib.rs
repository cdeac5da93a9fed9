//! A stand-in for the CUDA driver with the driver's C ABI, for tests only. It proves nothing about
//! the real one; `tests/test_conformance.py` holds the two to the same behaviour.
//!
//! Streams are threads, so work really runs late. GPU memory is shared between processes, and the
//! host cannot touch it. Work on memory that its GPU has no access to faults the context.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `SIMULATED_GPUS` | How many there are (4). `CUDA_VISIBLE_DEVICES` picks among them by index. |
//! | `SIMULATED_PEERS` | `0` if no GPU can reach another's memory. |
//! | `SIMULATED_BYTES` | The memory of each GPU (1 GiB), counting what this process has mapped. |
//! | `SIMULATED_FAIL` | `function:status`, read at each call. |
//! | `SIMULATED_LOG` | A file that gets a line `pid init` or `pid context GPU` for each. |
//! | `SIMULATED_PROFILE` | Any of the faults in [`profile`], with commas between. |

#![allow(non_snake_case, clippy::missing_safety_doc)]

/// Defines driver functions. Each body may use `?` on a status, and the driver as the name given.
macro_rules! driver_functions {
    ($driver:ident; $(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> crate::Status {
            let run = || -> crate::Outcome {
                #[allow(unused_variables)]
                let $driver = crate::driver::Driver::enter(stringify!($name))?;
                $body
                Ok(())
            };
            run().err().unwrap_or(0)
        }
    )*};
}

mod driver;
mod memory;
#[cfg_attr(unix, path = "os/linux.rs")]
#[cfg_attr(windows, path = "os/windows.rs")]
mod os;
mod profile;
mod streams;

type Status = i32;
type Outcome<T = ()> = Result<T, Status>;

const INVALID_VALUE: Status = 1;
const OUT_OF_MEMORY: Status = 2;
const NOT_INITIALIZED: Status = 3;
const NO_DEVICE: Status = 100;
const INVALID_DEVICE: Status = 101;
const INVALID_CONTEXT: Status = 201;
const INVALID_HANDLE: Status = 400;
const NOT_READY: Status = 600;
const ILLEGAL_ADDRESS: Status = 700;
const ALREADY_REGISTERED: Status = 712;
const NOT_SUPPORTED: Status = 801;
const CAPTURE_UNSUPPORTED: Status = 900;
const CAPTURE_INVALIDATED: Status = 901;

/// A pointer to a result, which the caller vouches for.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    fn set(&self, value: T) {
        // SAFETY: the caller of the driver function passed a valid pointer.
        unsafe { self.0.write_unaligned(value) }
    }

    fn get(&self) -> T {
        self.nth(0)
    }

    fn nth(&self, index: usize) -> T {
        // SAFETY: likewise.
        unsafe { self.0.add(index).read_unaligned() }
    }
}
