//! The short strings in recent dictionaries. Messages repeat them, and making and hashing a key costs more than the
//! rest of its entry.

use std::hash::BuildHasher;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyString;
use rustc_hash::FxBuildHasher;

const LONGEST: usize = 64;

/// Two to a hash, the newer first: enough for a large model's state dict, and at most two megabytes in all.
/// Each is null, or owns a string. The GIL guards them.
static KEYS: [[AtomicPtr<ffi::PyObject>; 2]; 2048] =
    [const { [const { AtomicPtr::new(std::ptr::null_mut()) }; 2] }; 2048];

/// The string whose UTF-8 is `bytes`.
#[inline]
pub(super) fn string<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyString>> {
    if bytes.len() > LONGEST {
        return PyString::from_bytes(py, bytes);
    }
    let slots = &KEYS[FxBuildHasher.hash_one(bytes) as usize % KEYS.len()];
    for slot in slots {
        // SAFETY: the slot owns a string or is null, and no Python code runs while that is borrowed.
        let known =
            unsafe { Borrowed::from_ptr_or_opt(py, slot.load(Relaxed)).map(|key| key.cast_unchecked::<PyString>()) };
        if let Some(key) = known.filter(|key| key.to_str().is_ok_and(|key| key.as_bytes() == bytes)) {
            return Ok(key.to_owned());
        }
    }
    let key = PyString::from_bytes(py, bytes)?;
    let oldest = slots.iter().fold(key.clone().into_ptr(), |newer, slot| slot.swap(newer, Relaxed));
    // SAFETY: it was the last slot's reference.
    drop(unsafe { Bound::from_owned_ptr_or_opt(py, oldest) });
    Ok(key)
}
