//! Trees of plain data and tensors, in the encoding that the Python package uses for messages and publications.

use super::wire::{MALFORMED, Reader};
use crate::{Error, Item, Result, Tensor};

/// Deeper trees are refused here, and in a message from Python are pickled.
pub const MAX_DEPTH: usize = 100;
/// A body can name a value that it has had already. Repeats may add this many values to a tree.
const MAX_REPEATS: usize = 1 << 22;

/// The first byte of a value.
#[doc(hidden)]
pub mod tag {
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
    /// Two values follow: the contents, and what Python needs to give them their type.
    pub const TYPED: u8 = 15;
    /// One of NumPy's scalars: its type number follows, then its size (u8) and its bytes.
    pub const SCALAR: u8 = 16;
    /// An ordinary instance: a value for its class follows, then its attributes as a dictionary has its pairs.
    pub const INSTANCE: u8 = 17;
    /// The class of such an instance: a length (u32) follows, and its pickle.
    pub const CLASS: u8 = 18;
    pub const REMEMBER: u8 = 0x80;
}

/// Plain data and tensors.
///
/// ```
/// use tensorferry::{Tensor, Value};
///
/// let tree = Value::dict([("step", Value::Int(7)), ("bias", Tensor::from_vec(vec![0.5f32], &[1])?.into())]);
/// let (body, items) = tree.encode()?;
/// let tree = Value::decode(&body, items)?;
/// assert_eq!(tree.get("bias").and_then(Value::as_tensor).unwrap().to_vec::<f32>()?, [0.5]);
/// # Ok::<(), tensorferry::Error>(())
/// ```
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Value {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Str(String),
    Bytes(Vec<u8>),
    /// Also what a Python tuple arrives as.
    List(Vec<Value>),
    /// Keys and values, in order.
    Dict(Vec<(Value, Value)>),
    /// In Python, a `tensorferry.Tensor`. Any library's array arrives as one.
    Tensor(Tensor),
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl Value {
    /// A dictionary whose keys are strings.
    pub fn dict(entries: impl IntoIterator<Item = (impl Into<String>, Self)>) -> Self {
        Self::Dict(entries.into_iter().map(|(key, value)| (Self::Str(key.into()), value)).collect())
    }

    /// The value under `key`, if this is a dictionary that has it.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let Self::Dict(entries) = self else { return None };
        entries.iter().find(|entry| matches!(&entry.0, Self::Str(name) if name == key)).map(|(_, value)| value)
    }

    /// The tensor, if it is one.
    pub fn as_tensor(&self) -> Option<&Tensor> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    /// The body and the items of a message that Python can receive.
    pub fn encode(&self) -> Result<(Vec<u8>, Vec<Item>)> {
        let mut message = Default::default();
        self.write(&mut message, 0).map(|()| message)
    }

    fn write(&self, message: &mut (Vec<u8>, Vec<Item>), depth: usize) -> Result<()> {
        let (body, items) = message;
        let mut sized = |tag: u8, len: usize, bytes: &[u8]| match u32::try_from(len) {
            Ok(len) if depth < MAX_DEPTH => {
                body.extend([&[tag], &len.to_ne_bytes()[..], bytes].into_iter().flatten());
                Ok(())
            }
            _ => Err(Error::Invalid(format!(
                "a tree has at most {MAX_DEPTH} levels, and a value at most {} parts",
                u32::MAX
            ))),
        };
        match self {
            Self::None => body.push(tag::NONE),
            Self::Bool(flag) => body.push(if *flag { tag::TRUE } else { tag::FALSE }),
            Self::Int(number) => body.extend([tag::INT].into_iter().chain(number.to_ne_bytes())),
            Self::Float(number) => body.extend([tag::FLOAT].into_iter().chain(number.to_ne_bytes())),
            Self::Str(text) => sized(tag::STR, text.len(), text.as_bytes())?,
            Self::Bytes(bytes) => sized(tag::BYTES, bytes.len(), bytes)?,
            Self::List(values) => {
                sized(tag::LIST, values.len(), &[])?;
                values.iter().try_for_each(|value| value.write(message, depth + 1))?;
            }
            Self::Dict(entries) => {
                sized(tag::DICT, entries.len(), &[])?;
                entries
                    .iter()
                    .flat_map(|(key, value)| [key, value])
                    .try_for_each(|value| value.write(message, depth + 1))?;
            }
            Self::Tensor(tensor) => {
                body.push(tag::ITEM);
                items.push(tensor.clone().into());
            }
        }
        Ok(())
    }

    /// The tree in a message. It fails for one that Python had to pickle, or that contains itself.
    pub fn decode(body: &[u8], items: impl IntoIterator<Item = Item>) -> Result<Self> {
        let mut decoder =
            Decoder { reader: Reader(body), items: items.into_iter(), memo: Vec::new(), built: 0, repeats: 0 };
        let value = decoder.value(0)?;
        if decoder.reader.0.is_empty() { Ok(value) } else { Err(MALFORMED) }
    }
}

struct Decoder<'a, I> {
    reader: Reader<'a>,
    items: I,
    /// Each value with its weight: about how many values it holds. An entry is empty while it is being built.
    memo: Vec<Option<(Value, usize)>>,
    built: usize,
    repeats: usize,
}

impl<I: Iterator<Item = Item>> Decoder<'_, I> {
    fn value(&mut self, depth: usize) -> Result<Value> {
        let not_plain = |why: &str| Error::Invalid(format!("this is not a tree of plain data and tensors: {why}"));
        let (tag, before) = (self.reader.value::<u8>()?, self.built);
        let slot = (tag & tag::REMEMBER != 0).then(|| (self.memo.len(), self.memo.push(None)).0);
        let has_length = (tag::STR..=tag::AGAIN).contains(&(tag & !tag::REMEMBER));
        let len = if has_length { self.reader.value::<u32>()? as usize } else { 0 };
        self.built += 1 + len / size_of::<Value>();
        let value = match tag & !tag::REMEMBER {
            _ if depth > MAX_DEPTH => return Err(MALFORMED),
            tag::NONE => Value::None,
            flag @ (tag::FALSE | tag::TRUE) => Value::Bool(flag == tag::TRUE),
            tag::INT => Value::Int(self.reader.value()?),
            tag::FLOAT => Value::Float(self.reader.value()?),
            tag::STR => Value::Str(str::from_utf8(self.reader.bytes(len)?).map_err(|_| MALFORMED)?.into()),
            tag::BYTES => Value::Bytes(self.reader.bytes(len)?.into()),
            tag::TUPLE | tag::LIST => Value::List((0..len).map(|_| self.value(depth + 1)).collect::<Result<_>>()?),
            tag::DICT => Value::Dict(
                (0..len).map(|_| Ok((self.value(depth + 1)?, self.value(depth + 1)?))).collect::<Result<_>>()?,
            ),
            tag::AGAIN => {
                let (value, weight) =
                    self.memo.get(len).ok_or(MALFORMED)?.as_ref().ok_or_else(|| not_plain("it contains itself"))?;
                (self.built, self.repeats) = (self.built + weight, self.repeats + weight);
                (self.repeats <= MAX_REPEATS).then(|| value.clone()).ok_or_else(|| not_plain("it repeats too much"))?
            }
            kind @ (tag::ITEM | tag::TORCH | tag::NUMPY) => {
                self.reader.bytes((kind == tag::NUMPY).into())?;
                self.items
                    .next()
                    .ok_or(MALFORMED)?
                    .into_tensor()
                    .ok_or_else(|| not_plain("it holds a queue or a handle"))?
                    .into()
            }
            tag::TYPED => (self.value(depth + 1)?, self.value(depth + 1)?).0,
            tag::PICKLE | tag::SCALAR | tag::INSTANCE => {
                return Err(not_plain("it holds an object that only Python has"));
            }
            _ => return Err(MALFORMED),
        };
        if let Some(slot) = slot {
            self.memo[slot] = Some((value.clone(), self.built - before));
        }
        Ok(value)
    }
}
