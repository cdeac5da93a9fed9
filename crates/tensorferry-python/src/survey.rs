//! What `tensorferry top` shows.

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use tensorferry::{Holdings, QueueSurvey, Survey};

use crate::errors::OrRaise;

/// A dict with these keys and values, after those of `holdings` if that is given.
macro_rules! record {
    ($py:expr, $holdings:expr, $($key:literal: $value:expr),*) => {{
        let dict = match $holdings {
            Some(holdings) => memory($py, holdings)?,
            None => PyDict::new($py),
        };
        $(dict.set_item($key, $value)?;)*
        PyResult::Ok(dict)
    }};
}

fn memory<'py>(py: Python<'py>, holdings: &Holdings) -> PyResult<Bound<'py, PyDict>> {
    let dict = [("host_bytes", holdings.host_bytes)].into_py_dict(py)?;
    dict.set_item("device_bytes", &holdings.device_bytes).map(|()| dict)
}

fn group<'py>(py: Python<'py>, group: &Survey) -> PyResult<Bound<'py, PyDict>> {
    let member = |(pid, holdings): &(u32, Holdings)| record!(py, Some(holdings), "pid": pid);
    let queue = |queue: &QueueSurvey| record!(py, Some(&queue.holdings), "id": queue.id, "depth": queue.depth, "maxsize": queue.capacity, "pids": &queue.pids);
    record!(py, None,
        "name": &group.name,
        "error": &group.error,
        "host_bytes_budget": group.budget,
        "in_use": memory(py, &group.in_use)?,
        "reserved": memory(py, &group.reserved)?,
        "members": group.members.iter().map(member).collect::<PyResult<Vec<_>>>()?,
        "queues": group.queues.iter().map(queue).collect::<PyResult<Vec<_>>>()?,
        "unopened_pickles": memory(py, &group.tickets)?
    )
}

#[pyfunction]
pub fn survey(py: Python<'_>) -> PyResult<Vec<Bound<'_, PyDict>>> {
    py.detach(tensorferry::survey).or_raise(py)?.iter().map(|each| group(py, each)).collect()
}
