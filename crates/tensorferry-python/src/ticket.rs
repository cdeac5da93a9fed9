//! Handing queues, shared tensors and file descriptors to other processes through pickle.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tensorferry::{Group, Item, Ticket};

use crate::codec::into_object;
use crate::errors::OrRaise;
use crate::queue::Queue;
use crate::runtime::blocking;
use crate::tensor::Tensor;

/// An open file descriptor that a message can carry.
#[pyclass(frozen, module = "tensorferry._native")]
pub struct Handle(pub tensorferry::Handle);

impl Handle {
    pub fn duplicate(&self) -> PyResult<tensorferry::Handle> {
        Ok(self.0.try_clone()?)
    }
}

#[pymethods]
impl Handle {
    /// Duplicates `fd`, or with `take` becomes its owner.
    #[new]
    #[pyo3(signature = (fd, take = false))]
    fn new(fd: u32, take: bool) -> PyResult<Self> {
        // SAFETY: this is private to the package, which passes descriptors that are open.
        Ok(Self(unsafe {
            if take { tensorferry::adopt_handle(fd as isize) } else { tensorferry::duplicate_handle(fd as isize) }
        }?))
    }

    fn fileno(&self) -> isize {
        tensorferry::raw_handle(&self.0)
    }
}

/// Stands in for a starting child in the group of a queue or a shared tensor.
#[pyclass(frozen, module = "tensorferry._native")]
pub struct Bearer(tensorferry::Bearer);

fn item_of(object: &Bound<'_, PyAny>) -> PyResult<(Item, Option<Group>)> {
    if let Ok(queue) = object.cast::<Queue>() {
        return queue.get().open().map(|queue| (queue.clone().into(), Some(queue.group().clone())));
    }
    object.cast::<Tensor>()?.get().on_current_stream(object.py()).map(|tensor| (tensor.clone().into(), tensor.group()))
}

#[pymethods]
impl Bearer {
    fn fileno(&self) -> isize {
        tensorferry::raw_handle(self.0.handle())
    }
}

/// A ticket for a queue or a tensor, and its bearer: none if `bearers` is none, else the one among them
/// that is in the right group, or a new one.
#[pyfunction]
pub fn issue_ticket<'py>(
    object: &Bound<'py, PyAny>,
    bearers: Option<Vec<Bound<'py, Bearer>>>,
) -> PyResult<Bound<'py, PyTuple>> {
    let (py, (item, group)) = (object.py(), item_of(object)?);
    let bearer = bearers.zip(group).map(|(bearers, group)| {
        match bearers.into_iter().find(|bearer| *bearer.get().0.group() == group) {
            Some(bearer) => Ok(bearer),
            None => Bound::new(py, Bearer(tensorferry::Bearer::new(&group).or_raise(py)?)),
        }
    });
    let bearer = bearer.transpose()?;
    let ticket = blocking(py, |wait| Ticket::new(&item, bearer.as_ref().map(|bearer| &bearer.get().0), wait))?;
    (ticket.to_string(), bearer).into_pyobject(py)
}

#[pyfunction]
pub fn open_ticket<'py>(py: Python<'py>, ticket: &str) -> PyResult<Bound<'py, PyAny>> {
    into_object(py, blocking(py, |wait| ticket.parse::<Ticket>()?.open(wait))?)
}
