//! Python objects as a message's body and items.
//!
//! Trees of the built-in types and of leaves are encoded here. A leaf is an object that travels as
//! an item: an array that is nothing but its bytes, a queue or a handle. A message with anything
//! else in it is pickled whole, with only its leaves left to us, so that identity is kept everywhere.

mod decode;
mod encode;

pub use decode::{decode, into_object};
pub use encode::{Encoded, encode, is_leaf};

/// Deeper trees are left to pickle, which has Python's own limit.
const MAX_DEPTH: usize = 100;

/// The first byte of a value.
mod tag {
    pub const NONE: u8 = 0;
    pub const FALSE: u8 = 1;
    pub const TRUE: u8 = 2;
    /// Eight bytes follow, as they do for a float.
    pub const INT: u8 = 3;
    pub const FLOAT: u8 = 4;
    /// A length (u32) follows, and then that many bytes, values or pairs.
    pub const STR: u8 = 5;
    pub const BYTES: u8 = 6;
    pub const TUPLE: u8 = 7;
    pub const LIST: u8 = 8;
    pub const DICT: u8 = 9;
    /// An index (u32) follows, among the values that had the [`REMEMBER`] bit.
    pub const AGAIN: u8 = 10;
    /// The next item, as its own kind of object.
    pub const ITEM: u8 = 11;
    pub const TORCH: u8 = 12;
    /// NumPy's type number follows.
    pub const NUMPY: u8 = 13;
    /// A list of leaves follows, and the rest of the body is the pickle.
    pub const PICKLE: u8 = 14;
    pub const REMEMBER: u8 = 0x80;
}
