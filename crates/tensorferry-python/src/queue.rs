//! `tensorferry.Queue`.

use std::sync::Mutex;
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyCFunction, PyGenericAlias, PyType};
use tensorferry::{Device, Error, Group, Item, Message, Receipt, Sending};

use crate::codec;
use crate::errors::{raise, to_python};
use crate::runtime::{blocking, hook, seconds, within};
use crate::tensor::parse_device;

/// A queue for any number of producers and consumers, with the methods of `multiprocessing.Queue`.
///
/// A message is any picklable object. Arrays inside it, at any depth, travel through shared memory
/// and arrive as the type that was sent. `maxsize` limits the messages waiting; 0 means no limit.
#[pyclass(frozen, subclass, weakref, module = "tensorferry")]
pub struct Queue(Mutex<Option<tensorferry::Queue>>);

impl From<tensorferry::Queue> for Queue {
    fn from(queue: tensorferry::Queue) -> Self {
        Self(Mutex::new(Some(queue)))
    }
}

impl Queue {
    #[inline]
    pub fn open(&self) -> PyResult<tensorferry::Queue> {
        self.0.lock().ok().and_then(|queue| queue.clone()).ok_or_else(|| PyValueError::new_err("the queue is closed"))
    }

    #[inline]
    fn receive(
        &self,
        py: Python<'_>,
        timeout: Option<Duration>,
        device: Option<Device>,
        message: &mut Message,
    ) -> PyResult<()> {
        let queue = self.open()?;
        within(py, timeout, |wait| queue.get_into(message, device.unwrap_or(Device::Cpu), wait)).map_err(|error| {
            match error {
                Error::Timeout => raise(hook!(py, "queue", "Empty").and_then(|class| class.call0())),
                Error::Undeliverable { receipt, .. } => raise(undeliverable(py, error.to_string(), queue, receipt)),
                error => to_python(py, error),
            }
        })
    }
}

fn undeliverable(
    py: Python<'_>,
    text: String,
    queue: tensorferry::Queue,
    receipt: Receipt,
) -> PyResult<Bound<'_, PyAny>> {
    let discard = PyCFunction::new_closure(py, None, None, move |arguments, _| {
        blocking(arguments.py(), |wait| queue.discard(receipt, wait))
    })?;
    hook!(py, "tensorferry._errors", "DeviceUnavailable")?.call1((text, discard))
}

#[inline]
fn limit(block: bool, timeout: Option<f64>) -> PyResult<Option<Duration>> {
    if block { seconds(timeout) } else { Ok(Some(Duration::ZERO)) }
}

#[pymethods]
impl Queue {
    #[new]
    #[pyo3(signature = (maxsize = 0))]
    fn new(py: Python<'_>, maxsize: i64) -> PyResult<Self> {
        blocking(py, |wait| tensorferry::Queue::new(maxsize.max(0) as usize, wait)).map(Self::from)
    }

    /// Sends `obj`, waiting for room. Raises `queue.Full` if there is none in time.
    ///
    /// Arrays are copied before the call returns (on CUDA: in the order of the current stream),
    /// except those shared on purpose, which go by reference. `copy=False` is your word that you
    /// will not write to the arrays again; those already in shared memory are then passed on as they are.
    #[pyo3(signature = (obj, block = Truthy(true), timeout = None, copy = Truthy(true)), text_signature = "($self, obj, block=True, timeout=None, copy=True)")]
    fn put(&self, obj: &Bound<'_, PyAny>, block: Truthy, timeout: Option<f64>, copy: Truthy) -> PyResult<()> {
        let (py, queue, timeout) = (obj.py(), self.open()?, limit(block.0, timeout)?);
        let mut message = codec::Encoded::default();
        codec::encode(obj, &mut message)?;
        if message.items.iter().any(Item::is_on_gpu) {
            hook!(py, "tensorferry._gpu", "finish_sends_at_exit")?.call0()?;
        }
        let sending = if copy.0 { Sending::Copy } else { Sending::PassOn };
        within(py, timeout, |wait| queue.put(&message.body, &message.items, sending, wait)).map_err(|error| match error
        {
            Error::Timeout => raise(hook!(py, "queue", "Full").and_then(|class| class.call0())),
            error => to_python(py, error),
        })
    }

    /// Takes the next message, waiting for one. Raises `queue.Empty` if none comes in time.
    ///
    /// Its CUDA tensors are ready on every stream. They arrive on the GPU that they were sent from,
    /// whatever its index here, unless `device` names where all tensors should be. NumPy arrays stay on the host.
    #[pyo3(signature = (block = Truthy(true), timeout = None, device = None), text_signature = "($self, block=True, timeout=None, device=None)")]
    fn get<'py>(
        &self,
        py: Python<'py>,
        block: Truthy,
        timeout: Option<f64>,
        device: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let device = device.map(parse_device).transpose()?;
        let mut message = Message::default();
        self.receive(py, limit(block.0, timeout)?, device, &mut message)?;
        let Message { body, items } = &mut message;
        let Some(device) = device else { return codec::decode(py, body, items.drain(..), None) };
        let deliver = |tensor: tensorferry::Tensor| {
            blocking(py, |wait| tensor.deliver(device, &Group::home(&wait.unlimited())?, &wait.unlimited()))
        };
        codec::decode(py, body, items.drain(..), Some(&deliver))
    }

    /// As `get`, and pins the message's host memory where the driver allows it.
    fn _get_pinned<'py>(&self, py: Python<'py>, gpu: u32) -> PyResult<Bound<'py, PyAny>> {
        let mut message = Message::default();
        self.receive(py, None, None, &mut message)?;
        let Message { body, items } = message;
        for item in &items {
            if let Item::Tensor(tensor) = item {
                let _ = within(py, None, |wait| tensor.pin(gpu, &wait.unlimited()));
            }
        }
        codec::decode(py, &body, items.into_iter(), None)
    }

    /// `put(obj, block=False)`.
    fn put_nowait(&self, obj: &Bound<'_, PyAny>) -> PyResult<()> {
        self.put(obj, Truthy(false), None, Truthy(true))
    }

    /// `get(block=False)`.
    fn get_nowait<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.get(py, Truthy(false), None, None)
    }

    /// The number of messages waiting.
    fn qsize(&self) -> PyResult<usize> {
        Ok(self.open()?.len())
    }

    /// Whether no message is waiting.
    fn empty(&self) -> PyResult<bool> {
        Ok(self.open()?.is_empty())
    }

    /// Whether `maxsize` messages are waiting.
    fn full(&self) -> PyResult<bool> {
        Ok(self.open()?.is_full())
    }

    /// Ends this object's use of the queue. Its messages stay for the other holders.
    fn close(&self) {
        let _queue = self.0.lock().ok().and_then(|mut queue| queue.take());
    }

    /// Does nothing: there is no feeder thread, and a `put` that returned needs nothing more.
    fn join_thread(&self) {}

    /// Does nothing, like `join_thread`.
    fn cancel_join_thread(&self) {}

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        hook!(this.py(), "tensorferry._tickets", "reduce")?.call1((this,))
    }

    #[classmethod]
    #[pyo3(signature = (key, /))]
    fn __class_getitem__<'py>(
        class: &Bound<'py, PyType>,
        key: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyGenericAlias>> {
        PyGenericAlias::new(class.py(), class, key)
    }
}

/// A flag given as any object, as the standard library takes them.
struct Truthy(bool);

impl FromPyObject<'_, '_> for Truthy {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        object.is_truthy().map(Self)
    }
}
