//! The core's errors as Python exceptions.

use pyo3::exceptions::{
    PyFileExistsError, PyFileNotFoundError, PyMemoryError, PyOSError, PyPermissionError, PyRuntimeError,
    PyTimeoutError, PyValueError,
};
use pyo3::prelude::*;
use tensorferry::Error;

use crate::runtime::hook;

pub fn to_python(py: Python<'_>, error: Error) -> PyErr {
    let text = error.to_string();
    let class = match error {
        Error::Interrupted(cause) => {
            return cause.downcast().map_or_else(|_| PyRuntimeError::new_err(text), |error| *error);
        }
        Error::Timeout => return PyTimeoutError::new_err(text),
        Error::OutOfMemory(_) => return PyMemoryError::new_err(text),
        Error::Invalid(_) => return PyValueError::new_err(text),
        Error::Refused(_) => return PyPermissionError::new_err(text),

        Error::NameInUse(_) => return PyFileExistsError::new_err(text),
        Error::UnknownName(_) => return PyFileNotFoundError::new_err(text),
        Error::Os { source, .. } => {
            // The fourth argument is a code of Windows, from which Python then takes the errno. Elsewhere it is ignored.
            let with_code = |code| PyOSError::new_err((code, text.clone(), py.None(), code));
            return source.raw_os_error().map_or(PyOSError::new_err(text.clone()), with_code);
        }
        Error::KeeperLost => hook!(py, "tensorferry._errors", "KeeperLost"),
        Error::TicketExpired(_) => hook!(py, "tensorferry._errors", "HandleExpired"),
        Error::PublisherGone(_) => hook!(py, "tensorferry._errors", "PublisherGone"),
        Error::MessageLost => hook!(py, "tensorferry._errors", "MessageLost"),
        Error::NoCuda(_) | Error::Cuda { .. } => hook!(py, "tensorferry._errors", "CudaError"),
        _ => return PyRuntimeError::new_err(text),
    };
    raise(class.and_then(|class| class.call1((text,))))
}

/// The exception `made`, or the failure to make it.
pub fn raise(made: PyResult<Bound<'_, PyAny>>) -> PyErr {
    made.map_or_else(|error| error, PyErr::from_value)
}

/// Converts the error of a call into the core.
pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for tensorferry::Result<T> {
    #[inline]
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| to_python(py, error))
    }
}
