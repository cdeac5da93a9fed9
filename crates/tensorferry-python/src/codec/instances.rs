//! Ordinary instances, such as most dataclasses: those that pickle would save as a class and a `__dict__`.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString, PyType};
use pyo3::{ffi, intern};

use crate::runtime::{hook, uncollected};

/// The pickle of the class of `object`, if its instances are ordinary.
pub(super) fn pickled_class<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyBytes>>> {
    Ok(hook!(object.py(), "tensorferry._pickling", "ordinary_class")?.call1((object,))?.extract()?)
}

/// The `__dict__` of an instance of such a class, unless that is shared, or has an entry that pickle might take for a method.
pub(super) fn attributes<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyDict>>> {
    let is_ordinary = |name: Bound<'_, PyAny>| {
        name.cast_exact::<PyString>().is_ok_and(|name| name.to_str().is_ok_and(|name| !name.starts_with("__")))
    };
    let attributes = dict_of(object)?.cast_into_exact::<PyDict>().ok();
    // SAFETY: it is alive. With more references than the instance's and this one, its values may be met twice.
    let attributes = attributes.filter(|attributes| unsafe { ffi::Py_REFCNT(attributes.as_ptr()) } <= 2);
    Ok(attributes.filter(|attributes| attributes.iter().all(|(name, _)| is_ordinary(name))))
}

fn dict_of<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: it takes any object, and returns a new reference.
    uncollected(object.py(), || unsafe {
        Bound::from_owned_ptr_or_err(object.py(), ffi::PyObject_GenericGetDict(object.as_ptr(), std::ptr::null_mut()))
    })
}

/// A class that has been received, and how to make its instances.
#[pyclass(frozen, module = "tensorferry._native")]
pub(super) struct Mould {
    class: Py<PyType>,
    /// If it is not ordinary in this process, as after a change to its module: what gives an instance its attributes.
    set_state: Option<Py<PyAny>>,
}

impl Mould {
    pub fn unpickle(py: Python<'_>, pickle: &[u8]) -> PyResult<Self> {
        let load = hook!(py, "tensorferry._pickling", "load_class")?;
        let (class, set_state) = load.call1((PyBytes::new(py, pickle),))?.extract()?;
        Ok(Self { class, set_state })
    }

    /// A new instance, and the dictionary to put its attributes in before [`Self::finish`].
    pub fn begin<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyDict>)> {
        let class = self.class.bind(py);
        if self.set_state.is_some() {
            return Ok((class.call_method1(intern!(py, "__new__"), (class,))?, PyDict::new(py)));
        }
        // SAFETY: the class's `__new__` is that of `object`, which does just this, and returns a new reference.
        let object = uncollected(py, || unsafe {
            Bound::from_owned_ptr_or_err(py, ffi::PyType_GenericAlloc(class.as_type_ptr(), 0))
        })?;
        let attributes = dict_of(&object)?.cast_into()?;
        Ok((object, attributes))
    }

    pub fn finish(&self, object: &Bound<'_, PyAny>, attributes: &Bound<'_, PyDict>) -> PyResult<()> {
        let set_state = self.set_state.as_ref().filter(|_| !attributes.is_empty());
        set_state.map_or(Ok(()), |set_state| set_state.call1(object.py(), (object, attributes)).map(drop))
    }
}

/// An attribute's name as pickle would give it, which makes looking it up quick.
pub(super) fn interned(name: Bound<'_, PyString>) -> Bound<'_, PyAny> {
    let (py, mut name) = (name.py(), name.into_ptr());
    // SAFETY: it is a string, and the call exchanges one owned reference for another.
    unsafe {
        ffi::PyUnicode_InternInPlace(&mut name);
        Bound::from_owned_ptr(py, name)
    }
}
