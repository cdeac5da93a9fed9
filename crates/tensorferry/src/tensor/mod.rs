//! Tensors: an element type, a layout and a device, over memory that something keeps alive.

mod batch;
mod caches;
mod copy;
mod dtype;
mod layout;
mod placement;
mod relay;
mod snapshot;
#[allow(clippy::module_inception)]
mod tensor;

pub(crate) use batch::Batch;
pub(crate) use caches::{claim_lines, copy_between_cores};
pub(crate) use copy::{Plan, copy_bytes};
pub use dtype::{DType, Element};
pub use layout::Layout;
pub(crate) use relay::{Direction, Piece, relay};
pub(crate) use snapshot::SMALL;
pub use tensor::{Device, Tensor};
