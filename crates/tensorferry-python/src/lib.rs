//! `tensorferry._native`: object trees, array libraries and the GIL, over the core crate.

mod buffer;
mod codec;
mod collate;
mod cuda;
mod dlpack;
mod errors;
mod export;
mod functions;
mod libraries;
mod publication;
mod queue;
mod runtime;
mod survey;
mod tensor;
mod ticket;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    /// The package chooses what is public.
    #[pymodule_init]
    fn start(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.delattr("__all__")
    }

    #[pymodule_export]
    use super::codec::Reducer;
    #[pymodule_export]
    use super::collate::Collator;
    #[pymodule_export]
    use super::cuda::{
        active_contexts, bound_device, capture_ended, capture_started, describe_gpu, device_count, distrusts_cuda_ipc,
        driver_version, finish_sends, is_initialised, require_sharing, why_staged,
    };
    #[cfg(feature = "testing")]
    #[pymodule_export]
    use super::functions::{audit, decode_body, halt_at};
    #[pymodule_export]
    use super::functions::{
        die_with, dtype_names, empty, from_bytes, limits, run_keeper, set_keeper_command, stats, tether, trim,
    };
    #[pymodule_export]
    use super::libraries::{torch_stream, wrap_array, wrap_buffer, wrap_capsule, wrap_pointer, wrap_storage};
    #[pymodule_export]
    use super::publication::{Publisher, Subscriber};
    #[pymodule_export]
    use super::queue::Queue;
    #[pymodule_export]
    use super::survey::survey;
    #[pymodule_export]
    use super::tensor::Tensor;
    #[pymodule_export]
    use super::ticket::{Bearer, Handle, issue_ticket, open_ticket};
}
