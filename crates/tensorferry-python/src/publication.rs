//! `tensorferry.Publisher` and `tensorferry.Subscriber`.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use tensorferry::{Device, Part, Version, Wait};

use crate::codec;
use crate::errors::OrRaise;
use crate::runtime::{blocking, seconds, within};
use crate::tensor::{Tensor, parse_device};

/// Publishes versions of a tree under a name. `tensorferry.publish` makes one.
#[pyclass(frozen, weakref, module = "tensorferry")]
pub struct Publisher {
    /// The name that readers attach to.
    #[pyo3(get)]
    name: String,
    /// With the parts that `_draft` has made. Nothing once it is closed.
    open: Mutex<Option<(tensorferry::Publisher, Vec<Part>)>>,
    /// Has an update that is under way close it, since a signal handler could not wait for that update.
    is_closing: AtomicBool,
}

/// For each part, the device that readers get its tensors on, and its bytes.
type Parts = Vec<(String, Tensor)>;

fn closed() -> PyErr {
    PyValueError::new_err("the publication is closed")
}

fn described(parts: &[Part]) -> Parts {
    parts.iter().map(|part| (part.device.to_string(), part.bytes.clone().into())).collect()
}

impl Publisher {
    fn with<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut tensorferry::Publisher, &mut Vec<Part>, &Wait<'_>) -> tensorferry::Result<T>,
    ) -> PyResult<T> {
        let mut open = self.open.lock_py_attached(py).map_err(|_| closed())?;
        let (publisher, draft) = open.as_mut().ok_or_else(closed)?;
        let result = blocking(py, |wait| work(publisher, draft, wait));
        open.take_if(|_| self.is_closing.load(SeqCst));
        result
    }
}

#[pymethods]
impl Publisher {
    #[staticmethod]
    fn _open(py: Python<'_>, name: String) -> PyResult<Self> {
        let publisher = blocking(py, |wait| tensorferry::Publisher::new(&name, wait))?;
        Ok(Self { name, open: Mutex::new(Some((publisher, Vec::new()))), is_closing: false.into() })
    }

    /// The number of the latest version. The first is 1.
    #[getter]
    fn version(&self, py: Python<'_>) -> PyResult<u64> {
        self.with(py, |publisher, _, _| Ok(publisher.version()))
    }

    /// Publishes a copy of `tree`, and returns its version's number. After an error, the last version stands.
    ///
    /// It waits for its copies, which on CUDA follow the work on the current stream, and never for a reader.
    fn update(&self, tree: &Bound<'_, PyAny>) -> PyResult<u64> {
        let encoded = codec::encode_plain(tree)?;
        self.with(tree.py(), |publisher, _, wait| publisher.update_encoded(&encoded.body, &encoded.items, wait))
    }

    /// Frees the name. Readers keep the last version.
    fn close(&self, py: Python<'_>) {
        self.is_closing.store(true, SeqCst);
        let open = self.open.try_lock().ok().and_then(|mut open| open.take());
        py.detach(|| drop(open));
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyAny>) {
        self.close(_exception.py());
    }

    /// The latest version's manifest, and its parts.
    fn _current(&self, py: Python<'_>) -> PyResult<(Vec<u8>, Parts)> {
        self.with(py, |publisher, _, _| publisher.current().map(|(parts, manifest)| (manifest, described(&parts))))
    }

    /// Unwritten parts with these devices and sizes, which `_release` publishes.
    fn _draft(&self, py: Python<'_>, sizes: Vec<(Bound<'_, PyAny>, usize)>) -> PyResult<Parts> {
        let sizes =
            sizes.iter().map(|(device, len)| Ok((parse_device(device)?, *len))).collect::<PyResult<Vec<_>>>()?;
        self.with(py, |publisher, draft, wait| {
            *draft = publisher.draft(&sizes, wait)?;
            Ok(described(draft))
        })
    }

    fn _release(&self, py: Python<'_>, manifest: Vec<u8>) -> PyResult<u64> {
        self.with(py, |publisher, draft, wait| publisher.release(std::mem::take(draft), manifest, wait))
    }
}

/// Reads what a `Publisher` publishes. `tensorferry.attach` makes one.
#[pyclass(frozen, weakref, module = "tensorferry")]
pub struct Subscriber {
    /// The name that it is attached to.
    #[pyo3(get)]
    name: String,
    open: Mutex<Option<tensorferry::Subscriber>>,
    /// Where host tensors go.
    device: Option<Device>,
}

type Numbered<'py> = (u64, Bound<'py, PyAny>);

impl Subscriber {
    fn open(&self) -> PyResult<tensorferry::Subscriber> {
        self.open.lock().ok().and_then(|open| open.clone()).ok_or_else(closed)
    }

    fn build<'py>(&self, py: Python<'py>, mut version: Version) -> PyResult<Numbered<'py>> {
        let items = version.take_tensors().into_iter().map(Into::into);
        let deliver = |tensor| blocking(py, |wait| version.deliver(tensor, self.device.unwrap_or(Device::Cpu), wait));
        let tree = codec::decode_plain(py, version.body(), items, self.device.map(|_| &deliver as _))?;
        Ok((version.number(), tree))
    }
}

#[pymethods]
impl Subscriber {
    /// Host tensors go to `device` only with `moves_all`.
    #[staticmethod]
    fn _open(
        py: Python<'_>,
        name: String,
        timeout: Option<f64>,
        device: Option<&Bound<'_, PyAny>>,
        moves_all: bool,
    ) -> PyResult<Self> {
        let device = device.map(parse_device).transpose()?;
        let attach = if timeout.is_some() {
            tensorferry::Subscriber::attach_when_published
        } else {
            tensorferry::Subscriber::attach
        };
        let subscriber = within(py, seconds(timeout)?, |wait| attach(&name, wait)).or_raise(py)?;
        let subscriber = device.into_iter().fold(subscriber, tensorferry::Subscriber::on);
        Ok(Self { name, open: Mutex::new(Some(subscriber)), device: device.filter(|_| moves_all) })
    }

    /// The number of the latest version.
    #[getter]
    fn version(&self) -> PyResult<u64> {
        Ok(self.open()?.version())
    }

    /// The latest version's number and its tree, even if the writer has gone.
    ///
    /// The tensors stay as they are for as long as you hold them. Your writes to those on the host stay
    /// in this tree. Those on a GPU are read-only, and a write to one is a CUDA fault in this process.
    fn latest<'py>(&self, py: Python<'py>) -> PyResult<Numbered<'py>> {
        let subscriber = self.open()?;
        self.build(py, blocking(py, |wait| subscriber.latest(wait))?)
    }

    /// As `latest`, once there is a version with a higher number.
    ///
    /// Raises `TimeoutError` if none comes in time, and `PublisherGone` if the writer has closed or died.
    #[pyo3(signature = (newer_than, timeout = None))]
    fn wait<'py>(&self, py: Python<'py>, newer_than: i64, timeout: Option<f64>) -> PyResult<Numbered<'py>> {
        let subscriber = self.open()?;
        let version = within(py, seconds(timeout)?, |wait| subscriber.wait(newer_than.max(0) as u64, wait));
        self.build(py, version.or_raise(py)?)
    }

    /// Lets go of the publication. Trees that you hold stay valid.
    fn close(&self) {
        let _open = self.open.lock().ok().and_then(|mut open| open.take());
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyAny>) {
        self.close();
    }
}
