//! Questions about GPUs that create no context.

use std::ffi::c_int;

use super::driver::{Driver, call};
use super::table;
use super::{Gpu, Transport};
use crate::{Error, Result, Wait};

/// The number of GPUs that this process can use; zero without a driver.
///
/// This initialises the driver, after which forked children cannot use CUDA.
pub fn device_count() -> usize {
    Driver::get().map_or(0, |driver| driver.gpus.len())
}

/// Whether any library in this process has initialised the driver. Asking does not.
pub fn is_initialised() -> bool {
    Driver::if_initialised().is_some()
}

/// The GPUs on which this process has a primary context, whoever made it.
pub fn active_contexts() -> Vec<u32> {
    Driver::if_initialised().map_or_else(Vec::new, |_| Gpu::active().map(|gpu| gpu.index).collect())
}

/// The GPU whose context is current on this thread, if any is.
pub fn bound_device() -> Option<u32> {
    let (gpus, mut device) = (&Driver::if_initialised()?.gpus, 0);
    // SAFETY: the output is valid for a write.
    unsafe { call!(gpus.first()?.table, cuCtxGetDevice(&mut device)) }.ok()?;
    gpus.iter().find(|gpu| gpu.device == device).map(|gpu| gpu.index)
}

/// The CUDA version that the driver supports, such as 13000 for 13.0. This initialises the driver.
pub fn driver_version() -> Result<u32> {
    let (gpu, mut version) = (Gpu::by_index(0)?, 0);
    // SAFETY: the output is valid for a write.
    unsafe { call!(gpu.table, cuDriverGetVersion(&mut version)) }.map(|()| version as u32)
}

/// What the driver says of a GPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Description {
    /// The model.
    pub name: String,
    /// As `nvidia-smi` writes it.
    pub uuid: String,
    /// All of its memory.
    pub bytes: usize,
    /// Whether the capability flags say that its memory can be shared between processes.
    pub claims_sharing: bool,
    /// How this process sends its tensors.
    pub transport: Transport,
}

/// Describes GPU `index`, after testing its transport if `test` is given and that is due. This initialises the driver.
pub fn describe(index: u32, test: Option<&Wait<'_>>) -> Result<Description> {
    let (gpu, mut name, mut bytes) = (Gpu::by_index(index)?, [0u8; 256], 0);
    // SAFETY: the outputs are valid for writes of the sizes given.
    unsafe {
        call!(gpu.table, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, gpu.device))?;
        call!(gpu.table, cuDeviceTotalMem_v2(&mut bytes, gpu.device))?;
    }
    Ok(Description {
        name: String::from_utf8_lossy(name.split(|byte| *byte == 0).next().unwrap_or_default()).into(),
        uuid: super::gpu::spell(gpu.uuid),
        bytes,
        claims_sharing: gpu.claims_sharing()?,
        transport: test.map_or_else(|| gpu.transport(), |wait| gpu.tested_transport(wait))?.clone(),
    })
}

impl Gpu {
    /// The GPU whose memory `address` is.
    pub(crate) fn owning(address: usize) -> Result<&'static Self> {
        let any = Self::by_index(0)?;
        let is_on_gpu = any.attribute(table::POINTER_ATTRIBUTE_MEMORY_TYPE, address) == Some(table::MEMORYTYPE_DEVICE);
        match any.attribute(table::POINTER_ATTRIBUTE_DEVICE_ORDINAL, address).filter(|_| is_on_gpu) {
            Some(index) => Self::by_index(index as u32),
            None => Err(Error::Invalid(format!("the field 'data' leads to {address:#x}, which is not GPU memory"))),
        }
    }

    /// Whether this GPU can read and write `address`. That is a question for its context, so this creates one.
    pub(crate) fn can_use(&'static self, address: usize) -> Result<bool> {
        let _bound = self.bind()?;
        Ok(self.attribute(table::POINTER_ATTRIBUTE_ACCESS_FLAGS, address)
            == Some(table::POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE))
    }

    fn attribute(&self, attribute: c_int, address: usize) -> Option<c_int> {
        let mut value = [0; 2];
        // SAFETY: the output has room for any attribute. A refusal is not remembered by the driver.
        unsafe { call!(self.table, cuPointerGetAttribute(value.as_mut_ptr().cast(), attribute, address as u64)) }
            .ok()
            .map(|()| value[0])
    }

    /// Whether this GPU can be given access to the memory of `owner`.
    pub(crate) fn can_reach(&self, owner: &Self) -> bool {
        let mut can = 0;
        // SAFETY: the output is valid for a write.
        self.index == owner.index
            || unsafe { call!(self.table, cuDeviceCanAccessPeer(&mut can, self.device, owner.device)) }.is_ok()
                && can != 0
    }

    /// The GPU through which to use this one's memory: `wanted` if that can reach it.
    pub(crate) fn or_peer(&'static self, wanted: Option<&'static Self>) -> &'static Self {
        wanted.filter(|wanted| wanted.can_reach(self)).unwrap_or(self)
    }
}
