//! Python objects as a message's body and items.
//!
//! Trees of the built-in types, of ordinary instances and of leaves are encoded here. A leaf is an object that
//! travels as an item: an array that is nothing but its bytes, a queue or a handle. A message with anything
//! else in it is pickled whole, with only its leaves left to us, so that identity is kept everywhere.
//!
//! A publication is never pickled: the Python package takes any other value apart, or refuses it.

mod decode;
mod encode;
mod instances;
mod keys;
mod reducer;

pub use decode::{decode, decode_plain, into_object};
pub use encode::{Encoded, encode, encode_plain};
pub use reducer::Reducer;
use tensorferry::value::{MAX_DEPTH, tag};
