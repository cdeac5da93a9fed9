//! Whether a GPU's memory may be shared between processes, or must be staged through the host.

use std::sync::OnceLock;

use super::driver::call;
use super::{Gpu, table, trial};
use crate::{Error, Result, Wait, os};

pub(crate) const VARIABLE: &str = "TENSORFERRY_CUDA_TRANSPORT";

/// How CUDA tensors travel, and why.
#[derive(Clone, PartialEq, Eq, Debug)]
pub enum Transport {
    /// In GPU memory that both processes map.
    Shared(&'static str),
    /// As copies, through the host.
    Staged(String),
    /// Staged, until a two-process test has shown that sharing works.
    Untested,
}

/// What this process knows of one GPU.
#[derive(Default)]
pub(super) struct Knowledge {
    presumed: OnceLock<Transport>,
    tested: OnceLock<Transport>,
}

/// Whether this is Windows or WSL2, where exporting another library's GPU memory can wipe it, and
/// the driver's capability flags have been wrong.
pub fn distrusts_ipc() -> bool {
    os::has_windows_gpu_driver()
}

impl Gpu {
    /// The transport as things stand. This runs no test, and creates no context.
    pub(crate) fn transport(&self) -> Result<&Transport> {
        match self.knowledge.tested.get().or(self.knowledge.presumed.get()) {
            Some(transport) => Ok(transport),
            None => self.presume().map(|presumed| self.knowledge.presumed.get_or_init(|| presumed)),
        }
    }

    /// The transport, after running the two-process test if it is due.
    pub(crate) fn tested_transport(&self, wait: &Wait<'_>) -> Result<&Transport> {
        if *self.transport()? == Transport::Untested {
            let _ = self.knowledge.tested.set(match trial::run(self, wait)? {
                Ok(()) => Transport::Shared("the two-process test passed"),
                Err(why) => Transport::Staged(format!("the two-process test of shared GPU memory failed: {why}")),
            });
        }
        self.transport()
    }

    fn presume(&self) -> Result<Transport> {
        let setting = std::env::var_os(VARIABLE).unwrap_or_default();
        Ok(match setting.to_string_lossy().trim().to_ascii_lowercase().as_str() {
            "shared" => Transport::Shared("TENSORFERRY_CUDA_TRANSPORT is 'shared'"),
            "staged" => Transport::Staged(format!("{VARIABLE} is 'staged'")),
            "auto" | "" if !self.claims_sharing()? => {
                Transport::Staged("the driver cannot export this GPU's memory".into())
            }
            "auto" | "" if distrusts_ipc() => Transport::Untested,
            "auto" | "" => Transport::Shared("the driver supports it on Linux"),
            _ => {
                return Err(Error::Invalid(format!(
                    "{VARIABLE} must be 'auto', 'shared' or 'staged', not {setting:?}"
                )));
            }
        })
    }

    /// What the capability flags say.
    pub(super) fn claims_sharing(&self) -> Result<bool> {
        let handles = match os::CUDA_HANDLE_TYPE {
            table::MEM_HANDLE_TYPE_WIN32 => table::DEVICE_ATTRIBUTE_HANDLE_TYPE_WIN32_HANDLE_SUPPORTED,
            _ => table::DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
        };
        [table::DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, handles].into_iter().try_fold(
            true,
            |all, flag| {
                let mut value = 0;
                // SAFETY: the output is valid for a write.
                unsafe { call!(self.table, cuDeviceGetAttribute(&mut value, flag, self.device)) }
                    .map(|()| all && value != 0)
            },
        )
    }
}
