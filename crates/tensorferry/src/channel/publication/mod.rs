//! One writer's latest tensors, for any number of readers that know only a name.
//!
//! A publication is a queue whose first message is the current version. Readers look at it without
//! taking it. The writer adds the next version, and then drops the first. So every version is whole,
//! lasts while anyone holds it, and survives a kill as any message does.
//!
//! A version's tensors lie in one block for each device, called a part. Its message has those parts
//! as its items. Its body is the version's number (u64), a UUID for each part, which is zero unless
//! the part is a GPU's that is staged on the host, and the manifest: the number of tensors (u64), for
//! each its part and its offset (u64 each) and its layout, and then the writer's own body.

mod door;
mod placing;
mod publisher;
mod subscriber;

pub use publisher::{Part, Publisher};
pub use subscriber::{Subscriber, Version};
