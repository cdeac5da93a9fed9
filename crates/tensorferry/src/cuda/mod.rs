//! The CUDA driver, loaded when first needed: from `TENSORFERRY_CUDA_DRIVER`, or else the system's.
//!
//! `table` has the raw functions, `driver` turns their results into errors, and the rest are
//! owning types. Every call that needs a context binds the GPU's primary one and then restores
//! what was current, including none.

mod capture;
mod discovery;
mod driver;
mod event;
mod gpu;
mod kernels;
mod memory;
mod stream;
mod table;
mod transport;
pub(crate) mod trial;

pub(crate) use capture::unless_capturing;
pub use capture::{capture_ended, capture_started};
pub use discovery::{
    Description, active_contexts, bound_device, describe, device_count, driver_version, is_initialised,
};
pub(crate) use event::Event;
pub(crate) use gpu::{Bound, Gpu, spell};
pub(crate) use memory::{DeviceMapping, DeviceMemory, Pinning, create_memory};
pub use stream::Stream;
pub use transport::{Transport, distrusts_ipc};
