//! Building an object tree. Everything read is checked: it comes from another process.

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyDict, PyList, PyString, PyTuple};
use pyo3::{IntoPyObjectExt, intern};
use smallvec::SmallVec;
use tensorferry::Item;

use super::instances::{self, Mould};
use super::{MAX_DEPTH, keys, tag};
use crate::libraries::numpy;
use crate::libraries::torch::Torch;
use crate::queue::Queue;
use crate::runtime::{hook, let_collector_run, uncollected};
use crate::tensor::Tensor;
use crate::ticket::Handle;

/// Brings a received tensor to where the caller wants it. NumPy's arrays, which can only be on the host, are left alone.
pub type Deliver<'a> = &'a dyn Fn(tensorferry::Tensor) -> PyResult<tensorferry::Tensor>;

struct Decoder<'a, 'py, I> {
    py: Python<'py>,
    rest: &'a [u8],
    items: I,
    deliver: Option<Deliver<'a>>,
    may_unpickle: bool,
    /// An entry is empty while its value is being built.
    memo: SmallVec<[Option<Bound<'py, PyAny>>; 16]>,
}

fn malformed() -> PyErr {
    PyRuntimeError::new_err("a message's body is not one that tensorferry's Python package wrote")
}

#[inline]
pub fn decode<'py>(
    py: Python<'py>,
    body: &[u8],
    items: impl Iterator<Item = Item>,
    deliver: Option<Deliver<'_>>,
) -> PyResult<Bound<'py, PyAny>> {
    let pickled = body.strip_prefix(&[tag::PICKLE]);
    let mut decoder =
        Decoder { py, rest: pickled.unwrap_or(body), items, deliver, may_unpickle: true, memo: SmallVec::new() };
    if pickled.is_none() {
        return decoder.whole();
    }
    let leaves = [(intern!(py, "buffers"), decoder.value(0)?)].into_py_dict(py)?;
    hook!(py, "pickle", "loads")?.call((PyBytes::new(py, decoder.rest),), Some(&leaves))
}

/// As [`decode`], but never unpickles.
pub fn decode_plain<'py>(
    py: Python<'py>,
    body: &[u8],
    items: impl Iterator<Item = Item>,
    deliver: Option<Deliver<'_>>,
) -> PyResult<Bound<'py, PyAny>> {
    Decoder { py, rest: body, items, deliver, may_unpickle: false, memo: SmallVec::new() }.whole()
}

impl<'a, 'py, I: Iterator<Item = Item>> Decoder<'a, 'py, I> {
    #[inline]
    fn whole(&mut self) -> PyResult<Bound<'py, PyAny>> {
        let_collector_run(self.py);
        let value = self.value(0)?;
        if self.rest.is_empty() { Ok(value) } else { Err(malformed()) }
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> PyResult<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or_else(malformed)?;
        self.rest = rest;
        Ok(*bytes)
    }

    fn index(&mut self) -> PyResult<usize> {
        Ok(u32::from_ne_bytes(self.array()?) as usize)
    }

    #[inline(always)]
    fn bytes(&mut self) -> PyResult<&'a [u8]> {
        let len = self.index()?;
        self.rest.split_off(..len).ok_or_else(malformed)
    }

    #[inline]
    fn item(&mut self, can_move: bool) -> PyResult<Item> {
        match (self.items.next().ok_or_else(malformed)?, self.deliver.filter(|_| can_move)) {
            (Item::Tensor(tensor), Some(deliver)) => deliver(tensor).map(Item::Tensor),
            (item, _) => Ok(item),
        }
    }

    #[inline]
    fn tensor(&mut self, can_move: bool) -> PyResult<tensorferry::Tensor> {
        self.item(can_move)?.into_tensor().ok_or_else(malformed)
    }

    /// As [`Self::value`], where a string is likely to have come before.
    #[inline(always)]
    fn word(&mut self, depth: usize) -> PyResult<Bound<'py, PyAny>> {
        let Some((&tag, rest)) = self.rest.split_first().filter(|(tag, _)| **tag & !tag::REMEMBER == tag::STR) else {
            return self.value(depth);
        };
        self.rest = rest;
        let key = keys::string(self.py, self.bytes()?)?.into_any();
        if tag & tag::REMEMBER != 0 {
            self.memo.push(Some(key.clone()));
        }
        Ok(key)
    }

    fn value(&mut self, depth: usize) -> PyResult<Bound<'py, PyAny>> {
        let (py, [tag]) = (self.py, self.array()?);
        let slot = (tag & tag::REMEMBER != 0).then(|| {
            self.memo.push(None);
            self.memo.len() - 1
        });
        let value = match tag & !tag::REMEMBER {
            _ if depth > MAX_DEPTH => return Err(malformed()),
            tag::NONE => py.None().into_bound(py),
            flag @ (tag::FALSE | tag::TRUE) => (flag == tag::TRUE).into_bound_py_any(py)?,
            tag::INT => i64::from_ne_bytes(self.array()?).into_bound_py_any(py)?,
            tag::FLOAT => f64::from_ne_bytes(self.array()?).into_bound_py_any(py)?,
            tag::STR => PyString::from_bytes(py, self.bytes()?)?.into_any(),
            tag::BYTES => PyBytes::new(py, self.bytes()?).into_any(),
            tag::AGAIN => {
                let index = self.index()?;
                self.memo.get(index).cloned().flatten().ok_or_else(malformed)?
            }
            tag::TUPLE => {
                let mut values = SmallVec::<[_; 8]>::new();
                for _ in 0..self.index()? {
                    values.push(self.value(depth + 1)?);
                }
                uncollected(py, || PyTuple::new(py, values.drain(..)))?.into_any()
            }
            tag::LIST => {
                let list = uncollected(py, || PyList::empty(py));
                self.remember(slot, &list);
                (0..self.index()?).try_for_each(|_| list.append(self.value(depth + 1)?))?;
                list.into_any()
            }
            tag::DICT => {
                let dict = uncollected(py, || PyDict::new(py));
                self.remember(slot, &dict);
                for _ in 0..self.index()? {
                    dict.set_item(self.word(depth + 1)?, self.word(depth + 1)?)?;
                }
                dict.into_any()
            }
            tag::NUMPY => {
                hook!(py, "numpy", "ndarray")?;
                let [number] = self.array()?;
                let tensor = Tensor::from(self.tensor(false)?);
                let owner = uncollected(py, || Bound::new(py, tensor))?;
                numpy::build(owner, numpy::dtype_of(py, number).ok_or_else(malformed)?)?
            }
            tag::INSTANCE => {
                let mould = self.value(depth + 1)?.cast_into_exact::<Mould>().map_err(|_| malformed())?;
                let (object, attributes) = mould.get().begin(py)?;
                self.remember(slot, &object);
                for _ in 0..self.index()? {
                    let name = instances::interned(self.word(depth + 1)?.cast_into_exact().map_err(|_| malformed())?);
                    attributes.set_item(name, self.word(depth + 1)?)?;
                }
                mould.get().finish(&object, &attributes)?;
                object
            }
            tag::CLASS if self.may_unpickle => Mould::unpickle(py, self.bytes()?)?.into_bound_py_any(py)?,
            tag::TYPED => {
                hook!(py, "tensorferry._plain", "build")?.call1((self.value(depth + 1)?, self.value(depth + 1)?))?
            }
            tag::SCALAR => {
                hook!(py, "numpy", "ndarray")?;
                let [number, size] = self.array()?;
                let bytes = self.rest.split_off(..usize::from(size)).ok_or_else(malformed)?;
                numpy::dtype_of(py, number)
                    .and_then(|dtype| numpy::build_scalar(&dtype, bytes))
                    .ok_or_else(malformed)??
            }
            tag::TORCH => Torch::import(py)?.build(py, self.tensor(true)?)?,
            tag::ITEM => into_object(py, self.item(true)?)?,
            _ => return Err(malformed()),
        };
        self.remember(slot, &value);
        Ok(value)
    }

    #[inline]
    fn remember(&mut self, slot: Option<usize>, value: &Bound<'py, PyAny>) {
        if let Some(slot) = slot {
            self.memo[slot] = Some(value.clone());
        }
    }
}

/// An item as its own kind of object.
pub fn into_object(py: Python<'_>, item: Item) -> PyResult<Bound<'_, PyAny>> {
    match item {
        Item::Tensor(tensor) => Tensor::from(tensor).into_bound_py_any(py),
        Item::Queue(queue) => Queue::from(queue).into_bound_py_any(py),
        Item::Handle(handle) => Handle(handle).into_bound_py_any(py),
    }
}
