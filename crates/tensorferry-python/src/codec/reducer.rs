//! What a pickler asks about each object, answered natively so that ordinary objects cost what they cost in pickle.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyType};
use rustc_hash::FxHashMap;

use super::encode::is_leaf;

/// Serves one message. Its `reduce` is the pickler's `reducer_override`.
#[pyclass(module = "tensorferry._native")]
pub struct Reducer {
    /// The objects that travel as items, in order.
    #[pyo3(get)]
    leaves: Py<PyList>,
    /// A leaf is pickled as a call of this function, with this argument.
    placeholder: (Py<PyAny>, Py<PyAny>),
    /// Gives the function that reduces instances of an object's class, or None if pickle is to do that.
    choose: Py<PyAny>,
    /// By the address of each class met so far: the class, and that function.
    chosen: FxHashMap<usize, (Py<PyType>, Option<Py<PyAny>>)>,
}

#[pymethods]
impl Reducer {
    #[new]
    fn new(py: Python<'_>, placeholder: (Py<PyAny>, Py<PyAny>), choose: Py<PyAny>) -> Self {
        Self { leaves: PyList::empty(py).unbind(), placeholder, choose, chosen: FxHashMap::default() }
    }

    #[pyo3(signature = (object, /))]
    fn reduce(&mut self, object: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
        let (py, address) = (object.py(), object.get_type_ptr() as usize);
        if let Some((_, None)) = self.chosen.get(&address) {
            return Ok(py.NotImplemented());
        }
        if is_leaf(object)? {
            self.leaves.bind(py).append(object)?;
            // A new tuple each time, since pickle would write one that it has seen as a reference to the first leaf.
            return (&self.placeholder.0, (&self.placeholder.1,)).into_py_any(py);
        }
        if !self.chosen.contains_key(&address) {
            self.chosen.insert(address, (object.get_type().unbind(), self.choose.call1(py, (object,))?.extract(py)?));
        }
        self.chosen[&address].1.as_ref().map_or_else(|| Ok(py.NotImplemented()), |reduce| reduce.call1(py, (object,)))
    }
}
