//! Whether a group shares a GPU's memory.
//!
//! A group has memory on a GPU only if some member found that sharing it works, so the others need
//! not test that again.

use super::Group;
use crate::cuda::{Gpu, Transport};
use crate::{Error, Result, Wait};

impl Group {
    /// Whether new tensors on `gpu` go in the arena. This runs no test.
    pub(crate) fn shares(&self, gpu: &Gpu) -> Result<bool> {
        let control = self.control();
        Ok(match gpu.transport()? {
            Transport::Untested => control.gpu_spaces().any(|space| control.heap(space).uuid() == gpu.uuid),
            transport => matches!(transport, Transport::Shared(_)),
        })
    }

    /// Why memory on GPU `index` cannot be shared with other processes, if it cannot. On Windows
    /// and WSL2, the first call takes a few seconds to find out.
    pub fn why_staged(&self, index: u32, wait: &Wait<'_>) -> Result<Option<String>> {
        let gpu = wait.detached(|| Gpu::by_index(index))?;
        if self.shares(gpu)? {
            return Ok(None);
        }
        Ok(if let Transport::Staged(why) = gpu.tested_transport(wait)? { Some(why.clone()) } else { None })
    }

    /// Fails, and says why, unless memory on GPU `index` can be shared with other processes.
    pub fn require_sharing(&self, index: u32, wait: &Wait<'_>) -> Result<()> {
        self.why_staged(index, wait)?.map_or(Ok(()), |why| Err(cannot_share(index, &why)))
    }
}

pub(super) fn cannot_share(index: u32, why: &str) -> Error {
    Error::NoCuda(format!(
        "this process cannot share memory on cuda:{index} with others, because {why}. Queues and publications \
         deliver copies instead; `tensorferry doctor` says more"
    ))
}
