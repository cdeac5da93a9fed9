//! Memory. A GPU address is reserved with no access; the bytes are in a second mapping that only streams use.

use std::collections::BTreeMap;

use crate::driver::{Driver, Gpu};
use crate::os::{self, Section};
use crate::profile::{self, has};
use crate::{
    ALREADY_REGISTERED, ILLEGAL_ADDRESS, INVALID_DEVICE, INVALID_VALUE, NOT_SUPPORTED, OUT_OF_MEMORY, Out, Outcome,
};

const GRANULARITY: usize = 2 << 20;

/// The page before an allocation's bytes: its length, its GPU on the machine, and the process that made it.
type Label = [usize; 3];
const LABEL: usize = 4096;

/// Physical memory.
struct Allocation {
    section: Section,
    len: usize,
    gpu: usize,
}

struct Region {
    len: usize,
    bytes: usize,
    /// The index of its GPU, or nothing for pinned host memory.
    gpu: Option<usize>,
    /// One bit for each GPU that may use it.
    access: u64,
    is_read_only: bool,
    /// Whether it has been through a legacy export.
    is_exported: bool,
}

#[derive(Default)]
pub struct Memory(BTreeMap<usize, Region>);

impl Memory {
    fn region(&self, address: usize) -> Option<(usize, &Region)> {
        self.0
            .range(..=address)
            .next_back()
            .map(|(start, region)| (address - start, region))
            .filter(|(offset, region)| *offset < region.len)
    }

    fn used(&self, gpu: Option<usize>) -> usize {
        self.0.values().filter(|region| region.gpu == gpu).map(|region| region.len).sum()
    }

    pub fn is_known(&self, address: usize) -> bool {
        self.region(address).is_some()
    }

    /// Where `gpu` finds the bytes at `address`.
    pub fn resolve(&self, gpu: &Gpu, address: usize, len: usize, writes: bool) -> Outcome<*mut u8> {
        let usable =
            |(offset, region): &(usize, &Region)| offset + len <= region.len && region.access >> gpu.index & 1 != 0;
        self.region(address)
            .filter(usable)
            .filter(|(_, region)| !(writes && region.is_read_only))
            .map(|(offset, region)| (region.bytes + offset) as *mut u8)
            .ok_or(ILLEGAL_ADDRESS)
    }
}

impl Allocation {
    fn new(driver: &Driver, gpu: &Gpu, len: usize) -> Outcome<Self> {
        if driver.memory.lock().unwrap().used(Some(gpu.index)) + len > driver.capacity {
            return Err(OUT_OF_MEMORY);
        }
        let section = Section::new(LABEL + len).ok_or(OUT_OF_MEMORY)?;
        let page = section.map(LABEL).ok_or(OUT_OF_MEMORY)?;
        Out(page as *mut Label).set([len, gpu.physical, std::process::id() as usize]);
        os::unmap(page, LABEL);
        Ok(Self { section, len, gpu: gpu.index })
    }

    fn of(handle: usize) -> &'static Self {
        // SAFETY: a handle is a leaked box, until it is released.
        unsafe { &*(handle as *const Self) }
    }

    fn map_at(&self, driver: &Driver, address: usize, access: u64) {
        let region = Region {
            len: self.len,
            bytes: self.section.map(LABEL + self.len).expect("address space") + LABEL,
            gpu: Some(self.gpu),
            access,
            is_read_only: false,
            is_exported: false,
        };
        driver.memory.lock().unwrap().0.insert(address, region);
    }
}

driver_functions! { driver;
    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) {
        free.set(driver.capacity.saturating_sub(driver.memory.lock().unwrap().used(Some(driver.current()?.index))));
        total.set(driver.capacity);
    }

    fn cuMemAlloc_v2(address: Out<usize>, len: usize) {
        let (gpu, start) = (driver.current()?, os::reserve(len));
        Allocation::new(driver, gpu, len)?.map_at(driver, start, 1 << gpu.index);
        address.set(start);
    }

    fn cuMemFree_v2(address: usize) {
        driver.current()?.synchronise();
        let region = driver.memory.lock().unwrap().0.remove(&address).ok_or(INVALID_VALUE)?;
        os::unmap(region.bytes - LABEL, LABEL + region.len);
        os::unreserve(address, region.len);
    }

    // Nothing here opens the handle: the export is there for what it does to the memory.
    fn cuIpcGetMemHandle(_handle: usize, address: usize) {
        driver.current()?;
        let mut memory = driver.memory.lock().unwrap();
        let start = address - memory.region(address).ok_or(INVALID_VALUE)?.0;
        let region = memory.0.get_mut(&start).filter(|region| region.gpu.is_some()).ok_or(INVALID_VALUE)?;
        if !std::mem::replace(&mut region.is_exported, true) && has(profile::ZEROING_EXPORT) {
            // SAFETY: the region's bytes are mapped.
            unsafe { (region.bytes as *mut u8).write_bytes(0, region.len) };
        }
    }

    // Not the driver's: the bytes that this process has pinned.
    fn simulatedPinnedBytes(bytes: Out<usize>) {
        bytes.set(driver.memory.lock().unwrap().used(None));
    }

    fn cuMemGetAllocationGranularity(bytes: Out<usize>, _properties: usize, _option: i32) {
        bytes.set(GRANULARITY);
    }

    fn cuMemCreate(handle: Out<usize>, len: usize, properties: Out<i32>, _flags: u64) {
        if has(profile::NO_VMM) {
            return Err(NOT_SUPPORTED);
        }
        // Windows needs attributes for the handle, and other systems refuse them.
        let has_attributes = Out(properties.0.cast::<usize>()).nth(2) != 0;
        if has_attributes != (os::HANDLE_TYPE == 2) || len == 0 || !len.is_multiple_of(GRANULARITY) {
            return Err(INVALID_VALUE);
        }
        handle.set(Box::into_raw(Box::new(Allocation::new(driver, driver.gpu(properties.nth(3))?, len)?)) as usize);
    }

    fn cuMemRelease(handle: usize) {
        // SAFETY: a handle is a leaked box.
        drop(unsafe { Box::from_raw(handle as *mut Allocation) });
    }

    fn cuMemExportToShareableHandle(exported: Out<os::Exported>, handle: usize, kind: u32, _flags: u64) {
        exported.set(Allocation::of(handle).section.export().filter(|_| kind == os::HANDLE_TYPE).ok_or(INVALID_VALUE)?);
    }

    fn cuMemImportFromShareableHandle(handle: Out<usize>, exported: isize, kind: u32) {
        let section = Section::import(exported).filter(|_| kind == os::HANDLE_TYPE).ok_or(INVALID_VALUE)?;
        let page = section.map(LABEL).ok_or(INVALID_VALUE)?;
        let [len, physical, maker] = Out(page as *mut Label).get();
        os::unmap(page, LABEL);
        let gpu = driver.gpus.iter().position(|gpu| gpu.physical == physical).ok_or(INVALID_DEVICE)?;
        let suffers = |fault| maker != std::process::id() as usize && has(fault);
        while suffers(profile::IMPORT_HANGS) {
            std::thread::park();
        }
        if suffers(profile::IMPORT_FAILS) {
            return Err(INVALID_VALUE);
        }
        let allocation = if suffers(profile::IMPORT_ZEROS) { Allocation::new(driver, &driver.gpus[gpu], len)? } else { Allocation { section, len, gpu } };
        handle.set(Box::into_raw(Box::new(allocation)) as usize);
    }

    fn cuMemAddressReserve(address: Out<usize>, len: usize, _alignment: usize, _hint: usize, _flags: u64) {
        address.set(os::reserve(len));
    }

    fn cuMemAddressFree(address: usize, len: usize) {
        os::unreserve(address, len);
    }

    fn cuMemMap(address: usize, len: usize, offset: usize, handle: usize, _flags: u64) {
        Some(Allocation::of(handle)).filter(|allocation| (offset, len) == (0, allocation.len)).ok_or(INVALID_VALUE)?.map_at(driver, address, 0);
    }

    fn cuMemUnmap(address: usize, _len: usize) {
        let region = driver.memory.lock().unwrap().0.remove(&address).ok_or(INVALID_VALUE)?;
        os::unmap(region.bytes - LABEL, LABEL + region.len);
    }

    fn cuMemSetAccess(address: usize, len: usize, description: Out<i32>, _count: usize) {
        let (gpu, mut memory) = (driver.gpu(description.nth(1))?, driver.memory.lock().unwrap());
        let region = memory.0.get_mut(&address).filter(|region| region.len == len).ok_or(INVALID_VALUE)?;
        if region.gpu != Some(gpu.index) && !driver.has_peers {
            return Err(INVALID_DEVICE);
        }
        region.access |= 1 << gpu.index;
        region.is_read_only = description.nth(2) == 1;
    }

    fn cuMemHostRegister_v2(address: usize, len: usize, _flags: u32) {
        driver.current()?;
        let mut memory = driver.memory.lock().unwrap();
        if memory.is_known(address) {
            return Err(ALREADY_REGISTERED);
        }
        if has(profile::LIMITED_PINNING) && memory.used(None) + len > profile::PIN_LIMIT {
            return Err(OUT_OF_MEMORY);
        }
        memory.0.insert(address, Region { len, bytes: address, gpu: None, access: u64::MAX, is_read_only: false, is_exported: false });
        // The real driver may do the same.
        os::hide_from_forks(address, len);
    }

    fn cuMemHostUnregister(address: usize) {
        driver.current()?.synchronise();
        driver.memory.lock().unwrap().0.remove(&address).ok_or(INVALID_VALUE)?;
    }

    fn cuMemHostGetDevicePointer_v2(on_gpu: Out<usize>, address: usize, _flags: u32) {
        driver.current()?;
        driver.memory.lock().unwrap().region(address).filter(|(_, region)| region.gpu.is_none()).ok_or(INVALID_VALUE)?;
        on_gpu.set(address + profile::shift());
    }

    fn cuPointerGetAttribute(value: Out<i32>, attribute: i32, address: usize) {
        let memory = driver.memory.lock().unwrap();
        let (_, region) = memory.region(address).ok_or(INVALID_VALUE)?;
        value.set(match attribute {
            2 => if region.gpu.is_some() { 2 } else { 1 },
            9 => region.gpu.unwrap_or(0) as i32,
            16 => driver.current().map_or(0, |gpu| (region.access >> gpu.index & 1) as i32 * 3),
            _ => return Err(INVALID_VALUE),
        });
    }
}
