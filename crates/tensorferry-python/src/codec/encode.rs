//! Walking an object tree.

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tensorferry::Item;

use super::{MAX_DEPTH, instances, tag};
use crate::libraries::numpy;
use crate::libraries::torch::Torch;
use crate::queue::Queue;
use crate::runtime::hook;
use crate::tensor::Tensor;
use crate::ticket::Handle;

/// Up to this many objects are found again faster by a scan than by hashing.
const FEW: usize = 16;
const KEY_BYTES: usize = 128;

/// An encoded message. Its items may borrow from objects that it keeps alive.
#[derive(Default)]
pub struct Encoded<'py> {
    pub body: Vec<u8>,
    pub items: SmallVec<[Item; 2]>,
    lenders: SmallVec<[Bound<'py, PyAny>; 2]>,
    /// The objects that may occur again, and the indices of all but the first few, by address.
    /// An instance's class is under its address plus one.
    seen: SmallVec<[Bound<'py, PyAny>; FEW]>,
    indices: FxHashMap<usize, usize>,
    /// The tuples and typed values that are still being written, which the decoder could not refer to yet.
    open_tuples: SmallVec<[usize; 4]>,
    /// The whole tree, if it must not be pickled.
    plain: Option<Bound<'py, PyAny>>,
}

enum Stop {
    NeedsPickle,
    Failed(PyErr),
}

impl From<PyErr> for Stop {
    fn from(error: PyErr) -> Self {
        Self::Failed(error)
    }
}

/// Fills `message`, which must be new. No array is copied yet.
#[inline]
pub fn encode<'py>(object: &Bound<'py, PyAny>, message: &mut Encoded<'py>) -> PyResult<()> {
    message.body.reserve(256);
    match message.value(object, 0) {
        Ok(()) => Ok(()),
        Err(Stop::Failed(error)) => Err(error),
        Err(Stop::NeedsPickle) => {
            *message = Encoded::default();
            let dumps = hook!(object.py(), "tensorferry._pickling", "dumps")?;
            let (pickle, leaves): (Bound<'py, PyBytes>, Bound<'py, PyAny>) = dumps.call1((object,))?.extract()?;
            message.body.push(tag::PICKLE);
            message.value(&leaves, 0).map_err(|stop| match stop {
                Stop::Failed(error) => error,
                Stop::NeedsPickle => PyRuntimeError::new_err("an array changed while it was being sent"),
            })?;
            message.body.extend_from_slice(pickle.as_bytes());
            Ok(())
        }
    }
}

/// Encodes a tree of arrays and plain data.
pub fn encode_plain<'py>(tree: &Bound<'py, PyAny>) -> PyResult<Encoded<'py>> {
    let mut message = Encoded { plain: Some(tree.clone()), ..Encoded::default() };
    match message.value(tree, 0) {
        Ok(()) => Ok(message),
        Err(Stop::Failed(error)) => Err(error),
        Err(Stop::NeedsPickle) => Err(PyValueError::new_err(format!(
            "cannot publish a tree that contains itself, is over {MAX_DEPTH} levels deep, or has a string of 4 GiB"
        ))),
    }
}

/// Whether `object` travels as an item.
pub(super) fn is_leaf(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(leaf(object, false)?.is_some())
}

/// An object that travels as an item.
struct Leaf<'py> {
    item: Item,
    tag: u8,
    numpy_type: Option<u8>,
    /// What the item borrows from.
    lender: Bound<'py, PyAny>,
}

/// With `is_plain`, only arrays are leaves, and nothing counts of them but their values.
#[inline]
fn leaf<'py>(object: &Bound<'py, PyAny>, is_plain: bool) -> PyResult<Option<Leaf<'py>>> {
    let py = object.py();
    let leaf = |item, tag| Leaf { item, tag, numpy_type: None, lender: object.clone() };
    if numpy::is_array(object)? {
        // SAFETY: it is an array, and the leaf keeps it alive.
        let array = unsafe { numpy::borrow(object) }?;
        return Ok(array.map(|(tensor, number)| Leaf { numpy_type: Some(number), ..leaf(tensor.into(), tag::NUMPY) }));
    }
    if let Some(torch) = Torch::get(py)?.filter(|torch| torch.is_tensor(object)) {
        let read = if is_plain { torch.read(object, false) } else { torch.read_whole(object) }?;
        return Ok(read.map(|(tensor, lender)| Leaf { lender, ..leaf(tensor.into(), tag::TORCH) }));
    }
    let item = if let Ok(tensor) = object.cast_exact::<Tensor>() {
        tensor.get().numpy_dtype.is_none().then(|| tensor.get().on_current_stream(py)).transpose()?.map(Item::Tensor)
    } else if is_plain {
        None
    } else if let Ok(queue) = object.cast::<Queue>() {
        Some(queue.get().open()?.into())
    } else {
        object.cast_exact::<Handle>().ok().map(|handle| handle.get().duplicate()).transpose()?.map(Item::Handle)
    };
    Ok(item.map(|item| leaf(item, tag::ITEM)))
}

impl<'py> Encoded<'py> {
    fn value(&mut self, object: &Bound<'py, PyAny>, depth: usize) -> Result<(), Stop> {
        if let Ok(text) = object.cast_exact::<PyString>() {
            match text.to_str() {
                Ok(text) => self.bytes(object, tag::STR, text.as_bytes()),
                Err(_) => self.typed(object, 0, depth),
            }
        } else if let Ok(int) = object.cast_exact::<PyInt>() {
            match int.extract::<i64>() {
                Ok(int) => self.scalar(tag::INT, &int.to_ne_bytes()),
                Err(_) => self.typed(object, 0, depth),
            }
        } else if let Ok(float) = object.cast_exact::<PyFloat>() {
            self.scalar(tag::FLOAT, &float.value().to_ne_bytes())
        } else if object.is_none() {
            self.scalar(tag::NONE, &[])
        } else if let Ok(flag) = object.cast_exact::<PyBool>() {
            self.scalar(if flag.is_true() { tag::TRUE } else { tag::FALSE }, &[])
        } else if let Ok(bytes) = object.cast_exact::<PyBytes>() {
            self.bytes(object, tag::BYTES, bytes.as_bytes())
        } else if depth >= MAX_DEPTH {
            Err(Stop::NeedsPickle)
        } else {
            self.compound(object, depth)
        }
    }

    /// There are at most eight `bytes`.
    #[inline(always)]
    fn scalar(&mut self, tag: u8, bytes: &[u8]) -> Result<(), Stop> {
        let mut record = [tag; 9];
        record[1..=bytes.len()].copy_from_slice(bytes);
        self.body.extend_from_slice(&record[..=bytes.len()]);
        Ok(())
    }

    fn bytes(&mut self, object: &Bound<'py, PyAny>, tag: u8, bytes: &[u8]) -> Result<(), Stop> {
        // In a publication, a key is quicker to write again than to remember.
        let is_key = self.plain.is_some() && bytes.len() <= KEY_BYTES;
        let Some(remember) = (if is_key { Some(0) } else { self.first_sight(object)? }) else { return Ok(()) };
        self.sized(tag | remember, bytes.len())?;
        self.body.extend_from_slice(bytes);
        Ok(())
    }

    fn sized(&mut self, tag: u8, len: usize) -> Result<(), Stop> {
        self.scalar(tag, &u32::try_from(len).map_err(|_| Stop::NeedsPickle)?.to_ne_bytes())
    }

    /// Refers back to `object` if it has been written. If not, returns the bit to add to its tag.
    fn first_sight(&mut self, object: &Bound<'py, PyAny>) -> Result<Option<u8>, Stop> {
        // SAFETY: the object is alive. Its container has one reference and the walk another, so it is nowhere else.
        if !self.body.is_empty() && unsafe { ffi::Py_REFCNT(object.as_ptr()) } <= 2 {
            return Ok(Some(0));
        }
        let address = object.as_ptr() as usize;
        match self
            .seen
            .iter()
            .take(FEW)
            .position(|seen| seen.is(object))
            .or_else(|| self.indices.get(&address).copied())
        {
            Some(_) if self.open_tuples.contains(&address) => Err(Stop::NeedsPickle),
            Some(index) => self.sized(tag::AGAIN, index).map(|()| None),
            None => {
                if self.seen.len() >= FEW {
                    self.indices.insert(address, self.seen.len());
                }
                self.seen.push(object.clone());
                Ok(Some(tag::REMEMBER))
            }
        }
    }

    fn compound(&mut self, object: &Bound<'py, PyAny>, depth: usize) -> Result<(), Stop> {
        let Some(remember) = self.first_sight(object)? else { return Ok(()) };
        if let Ok(dict) = object.cast_exact::<PyDict>() {
            self.sized(tag::DICT | remember, dict.len())?;
            self.entries(dict, depth)
        } else if let Ok(list) = object.cast_exact::<PyList>() {
            // Reading an array can let another thread change the list, which `get_item` then notices.
            let len = list.len();
            self.sized(tag::LIST | remember, len)?;
            (0..len).try_for_each(|index| self.value(&list.get_item(index)?, depth + 1))
        } else if let Ok(tuple) = object.cast_exact::<PyTuple>() {
            self.open_tuples.push(object.as_ptr() as usize);
            self.sized(tag::TUPLE | remember, tuple.len())?;
            tuple.iter().try_for_each(|value| self.value(&value, depth + 1))?;
            self.open_tuples.pop();
            Ok(())
        } else if let Some(Leaf { item, tag, numpy_type, lender }) = leaf(object, self.plain.is_some())? {
            self.items.push(item);
            self.lenders.push(lender);
            self.scalar(tag | remember, numpy_type.as_slice())
        } else if self.plain.is_none()
            && numpy::write_scalar(object, |record| {
                self.body.push(tag::SCALAR | remember);
                self.body.extend_from_slice(record)
            })?
        {
            Ok(())
        } else if self.plain.is_none() {
            self.instance(object, remember, depth)
        } else {
            self.typed(object, remember, depth)
        }
    }

    fn instance(&mut self, object: &Bound<'py, PyAny>, remember: u8, depth: usize) -> Result<(), Stop> {
        let key = object.get_type_ptr() as usize + 1;
        self.body.push(tag::INSTANCE | remember);
        if let Some(index) = self.indices.get(&key) {
            self.sized(tag::AGAIN, *index)?;
        } else {
            let pickle = instances::pickled_class(object)?.ok_or(Stop::NeedsPickle)?;
            self.sized(tag::CLASS | tag::REMEMBER, pickle.as_bytes().len())?;
            self.body.extend_from_slice(pickle.as_bytes());
            self.indices.insert(key, self.seen.len());
            // The class itself is not what the decoder remembers here, and must not be found among the seen.
            self.seen.push(pickle.into_any());
            self.lenders.push(object.get_type().into_any());
        }
        let attributes = instances::attributes(object)?.ok_or(Stop::NeedsPickle)?;
        self.body.extend_from_slice(&u32::try_from(attributes.len()).map_err(|_| Stop::NeedsPickle)?.to_ne_bytes());
        self.entries(&attributes, depth)
    }

    /// Writes a value that has no tag of its own, where the message cannot be pickled.
    #[cold]
    fn typed(&mut self, object: &Bound<'py, PyAny>, remember: u8, depth: usize) -> Result<(), Stop> {
        let tree = self.plain.as_ref().filter(|_| depth < MAX_DEPTH).ok_or(Stop::NeedsPickle)?;
        let parts: [Bound<'py, PyAny>; 2] =
            hook!(object.py(), "tensorferry._plain", "take_apart")?.call1((object, tree))?.extract()?;
        self.open_tuples.push(object.as_ptr() as usize);
        self.body.push(tag::TYPED | remember);
        parts.iter().try_for_each(|part| self.value(part, depth + 1))?;
        self.open_tuples.pop();
        Ok(())
    }

    fn entries(&mut self, dict: &Bound<'py, PyDict>, depth: usize) -> Result<(), Stop> {
        let (py, len) = (dict.py(), dict.len());
        let (mut position, mut key, mut value) = (0, std::ptr::null_mut(), std::ptr::null_mut());
        for _ in 0..len {
            // SAFETY: the references are borrowed, and are owned before any Python code can run.
            let pair = unsafe {
                (ffi::PyDict_Next(dict.as_ptr(), &mut position, &mut key, &mut value) != 0)
                    .then(|| [key, value].map(|object| Bound::from_borrowed_ptr(py, object)))
            };
            let pair =
                pair.ok_or_else(|| PyRuntimeError::new_err("a dictionary changed size while it was being sent"))?;
            pair.iter().try_for_each(|object| self.value(object, depth + 1))?;
        }
        Ok(())
    }
}
