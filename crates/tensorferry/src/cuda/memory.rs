//! GPU memory, shared between processes or private, and host memory that a GPU can reach.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Gpu;
use super::driver::call;
use super::table::{self, Address, MemAccessDesc, MemAllocationProp, MemLocation};
use crate::error::During;
use crate::{Error, Result, os};

impl Gpu {
    fn location(&self) -> MemLocation {
        MemLocation { kind: table::MEM_LOCATION_TYPE_DEVICE, id: self.device }
    }

    fn shareable(&self) -> Result<MemAllocationProp> {
        Ok(MemAllocationProp {
            kind: table::MEM_ALLOCATION_TYPE_PINNED,
            requested_handle_types: os::CUDA_HANDLE_TYPE,
            location: self.location(),
            win32_handle_meta_data: os::cuda_handle_attributes().during("name this user")?,
            alloc_flags: [0; 8],
        })
    }

    /// What the size of shareable memory must be a multiple of.
    pub fn granularity(&'static self) -> Result<usize> {
        let (_bound, mut bytes) = (self.bind()?, 0);
        // SAFETY: both pointers are valid.
        unsafe {
            call!(
                self.table,
                cuMemGetAllocationGranularity(&mut bytes, &self.shareable()?, table::MEM_ALLOC_GRANULARITY_MINIMUM)
            )
        }?;
        Ok(bytes)
    }

    /// Gives this GPU access to a whole [`DeviceMapping`]. It needs no context.
    pub fn allow(&self, base: usize, len: usize, may_write: bool) -> Result<()> {
        let flags = if may_write { table::MEM_ACCESS_FLAGS_PROT_READWRITE } else { table::MEM_ACCESS_FLAGS_PROT_READ };
        let access = MemAccessDesc { location: self.location(), flags };
        // SAFETY: the description is valid, and the driver checks the range.
        unsafe { call!(self.table, cuMemSetAccess(base as Address, len, &access, 1)) }
    }

    /// The GPU's free and total bytes.
    pub fn memory(&'static self) -> Result<(usize, usize)> {
        let (_bound, mut free, mut total) = (self.bind()?, 0, 0);
        // SAFETY: both outputs are valid for writes.
        unsafe { call!(self.table, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok((free, total))
    }
}

/// Creates `len` bytes on `gpu` and exports them while they are still empty; `None` if it is full.
/// The handle alone keeps the memory alive.
pub(crate) fn create_memory(gpu: &'static Gpu, len: usize) -> Result<Option<os::Handle>> {
    let (_bound, mut memory, mut raw) = (gpu.bind()?, 0, -1 as os::CudaHandle);
    // SAFETY: the pointers are valid, and the exported handle has no other owner.
    unsafe {
        match call!(gpu.table, cuMemCreate(&mut memory, len, &gpu.shareable()?, 0)) {
            Err(Error::Cuda { code: table::ERROR_OUT_OF_MEMORY, .. }) => return Ok(None),
            created => created?,
        }
        let exported =
            call!(gpu.table, cuMemExportToShareableHandle((&raw mut raw).cast(), memory, os::CUDA_HANDLE_TYPE, 0));
        (gpu.table.cuMemRelease)(memory);
        exported?;
        os::adopt_handle(raw as _).map(Some).during("export GPU memory")
    }
}

/// Shared GPU memory mapped into this process. No queued work may use it when it is dropped.
pub(crate) struct DeviceMapping {
    gpu: &'static Gpu,
    base: Address,
    len: usize,
}

impl DeviceMapping {
    /// Maps it with the context of `gpu`, which need not be the GPU that it is on.
    pub fn new(gpu: &'static Gpu, handle: &os::Handle, len: usize) -> Result<Self> {
        let (_bound, mut base, mut memory) = (gpu.bind()?, 0, 0);
        // SAFETY: the pointers are valid, and the range is reserved before it is mapped.
        unsafe {
            call!(gpu.table, cuMemAddressReserve(&mut base, len, 0, 0, 0))?;
            let mapping = Self { gpu, base, len };
            call!(
                gpu.table,
                cuMemImportFromShareableHandle(&mut memory, os::raw_handle(handle), os::CUDA_HANDLE_TYPE)
            )?;
            let mapped = call!(gpu.table, cuMemMap(base, len, 0, memory, 0));
            (gpu.table.cuMemRelease)(memory);
            mapped.map(|()| mapping)
        }
    }

    pub fn base(&self) -> usize {
        self.base as usize
    }
}

impl Drop for DeviceMapping {
    fn drop(&mut self) {
        // In a forked child there is no context, and nothing to undo.
        let Ok(_bound) = self.gpu.bind() else { return };
        // SAFETY: this object owns the range.
        unsafe {
            (self.gpu.table.cuMemUnmap)(self.base, self.len);
            (self.gpu.table.cuMemAddressFree)(self.base, self.len);
        }
    }
}

/// GPU memory of this process alone. Dropping it waits for all of the GPU's queued work.
pub(crate) struct DeviceMemory {
    gpu: &'static Gpu,
    base: Address,
    len: usize,
}

static PRIVATE_BYTES: AtomicUsize = AtomicUsize::new(0);
static PINNED_BYTES: AtomicUsize = AtomicUsize::new(0);

impl DeviceMemory {
    /// Nothing if the GPU is full.
    pub fn new(gpu: &'static Gpu, len: usize) -> Result<Option<Self>> {
        let (_bound, mut base) = (gpu.bind()?, 0);
        // SAFETY: the output is valid for a write.
        match unsafe { call!(gpu.table, cuMemAlloc_v2(&mut base, len)) } {
            Err(Error::Cuda { code: table::ERROR_OUT_OF_MEMORY, .. }) => return Ok(None),
            allocated => allocated?,
        }
        PRIVATE_BYTES.fetch_add(len, Relaxed);
        Ok(Some(Self { gpu, base, len }))
    }

    pub fn base(&self) -> usize {
        self.base as usize
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_on(&self, gpu: &Gpu) -> bool {
        self.gpu.index == gpu.index
    }

    /// The bytes in all that exist.
    pub fn total() -> usize {
        PRIVATE_BYTES.load(Relaxed)
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        PRIVATE_BYTES.fetch_sub(self.len, Relaxed);
        let Ok(_bound) = self.gpu.bind() else { return };
        // SAFETY: this object owns the allocation.
        unsafe { (self.gpu.table.cuMemFree_v2)(self.base) };
    }
}

/// Keeps a host mapping page-locked for every GPU. It must be dropped first, and while unused.
pub(crate) struct Pinning {
    gpu: &'static Gpu,
    base: usize,
    len: usize,
}

impl Pinning {
    /// Whether `len` more bytes are within what we allow ourselves to pin.
    pub fn can_afford(len: usize) -> bool {
        static BUDGET: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
        PINNED_BYTES.load(Relaxed) + len <= *BUDGET.get_or_init(os::pin_budget)
    }

    pub fn new(gpu: &'static Gpu, mapping: &os::Mapping) -> Result<Self> {
        let _bound = gpu.bind()?;
        let flags = table::MEMHOSTREGISTER_PORTABLE | table::MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the range is mapped, and outlives the pinning.
        unsafe { call!(gpu.table, cuMemHostRegister_v2(mapping.base(), mapping.len(), flags)) }?;
        let pinning = Self { gpu, base: mapping.base(), len: mapping.len() };
        PINNED_BYTES.fetch_add(pinning.len, Relaxed);
        mapping.keep_across_fork().during("keep pinned memory visible to forked children")?;
        Ok(pinning)
    }
}

impl Drop for Pinning {
    fn drop(&mut self) {
        PINNED_BYTES.fetch_sub(self.len, Relaxed);
        let Ok(_bound) = self.gpu.bind() else { return };
        // SAFETY: this object registered the range.
        unsafe { (self.gpu.table.cuMemHostUnregister)(self.base) };
    }
}
