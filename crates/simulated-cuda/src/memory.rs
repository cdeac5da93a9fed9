//! Memory. A GPU address is reserved with no access; the bytes are in a second mapping that only streams use.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;

use crate::driver::{Driver, Gpu};
use crate::{ALREADY_REGISTERED, ILLEGAL_ADDRESS, INVALID_DEVICE, INVALID_VALUE, OUT_OF_MEMORY, Out, Outcome};

const GRANULARITY: usize = 2 << 20;

/// Physical memory: a file with one more byte, which names its GPU on the machine.
struct Allocation {
    file: File,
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

    fn used(&self, gpu: usize) -> usize {
        self.0.values().filter(|region| region.gpu == Some(gpu)).map(|region| region.len).sum()
    }

    pub fn is_known(&self, address: usize) -> bool {
        self.region(address).is_some()
    }

    /// Where `gpu` finds the bytes at `address`.
    pub fn resolve(&self, gpu: &Gpu, address: usize, len: usize) -> Outcome<*mut u8> {
        let usable =
            |(offset, region): &(usize, &Region)| offset + len <= region.len && region.access >> gpu.index & 1 != 0;
        self.region(address)
            .filter(usable)
            .map(|(offset, region)| (region.bytes + offset) as *mut u8)
            .ok_or(ILLEGAL_ADDRESS)
    }
}

fn map(len: usize, file: Option<&File>) -> usize {
    let (access, flags) = file.map_or((libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS), |_| {
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED)
    });
    // SAFETY: the kernel picks an unused address. As with the real driver, forked children do not get it.
    unsafe {
        let address = libc::mmap(std::ptr::null_mut(), len, access, flags, file.map_or(-1, File::as_raw_fd), 0);
        assert_ne!(address, libc::MAP_FAILED);
        libc::madvise(address, len, libc::MADV_DONTFORK);
        address as usize
    }
}

fn unmap(address: usize, len: usize) {
    // SAFETY: the range came from `map`.
    unsafe { libc::munmap(address as *mut _, len) };
}

impl Allocation {
    fn new(driver: &Driver, gpu: &Gpu, len: usize) -> Outcome<Self> {
        if driver.memory.lock().unwrap().used(gpu.index) + len > driver.capacity {
            return Err(OUT_OF_MEMORY);
        }
        // SAFETY: the descriptor is new.
        let file = unsafe { File::from_raw_fd(libc::memfd_create(c"simulated GPU".as_ptr(), libc::MFD_CLOEXEC)) };
        file.write_all_at(&[gpu.physical as u8], len as u64).map_err(|_| OUT_OF_MEMORY)?;
        Ok(Self { file, len, gpu: gpu.index })
    }

    fn of(handle: usize) -> &'static Self {
        // SAFETY: a handle is a leaked box, until it is released.
        unsafe { &*(handle as *const Self) }
    }

    fn map_at(&self, driver: &Driver, address: usize, access: u64) {
        let region = Region { len: self.len, bytes: map(self.len, Some(&self.file)), gpu: Some(self.gpu), access };
        driver.memory.lock().unwrap().0.insert(address, region);
    }
}

driver_functions! { driver;
    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) {
        free.set(driver.capacity.saturating_sub(driver.memory.lock().unwrap().used(driver.current()?.index)));
        total.set(driver.capacity);
    }

    fn cuMemAlloc_v2(address: Out<usize>, len: usize) {
        let (gpu, start) = (driver.current()?, map(len, None));
        Allocation::new(driver, gpu, len)?.map_at(driver, start, 1 << gpu.index);
        address.set(start);
    }

    fn cuMemGetAllocationGranularity(bytes: Out<usize>, _properties: usize, _option: i32) {
        bytes.set(GRANULARITY);
    }

    fn cuMemCreate(handle: Out<usize>, len: usize, properties: Out<i32>, _flags: u64) {
        if len == 0 || !len.is_multiple_of(GRANULARITY) {
            return Err(INVALID_VALUE);
        }
        handle.set(Box::into_raw(Box::new(Allocation::new(driver, driver.gpu(properties.nth(3))?, len)?)) as usize);
    }

    fn cuMemRelease(handle: usize) {
        // SAFETY: a handle is a leaked box.
        drop(unsafe { Box::from_raw(handle as *mut Allocation) });
    }

    fn cuMemExportToShareableHandle(descriptor: Out<i32>, handle: usize, _kind: u32, _flags: u64) {
        descriptor.set(Allocation::of(handle).file.try_clone().map_err(|_| OUT_OF_MEMORY)?.into_raw_fd());
    }

    fn cuMemImportFromShareableHandle(handle: Out<usize>, descriptor: isize, _kind: u32) {
        // SAFETY: the caller keeps the descriptor open during the call.
        let file = File::from(unsafe { BorrowedFd::borrow_raw(descriptor as i32) }.try_clone_to_owned().map_err(|_| INVALID_VALUE)?);
        let (len, mut physical) = (file.metadata().map_err(|_| INVALID_VALUE)?.len().saturating_sub(1), [0]);
        file.read_exact_at(&mut physical, len).map_err(|_| INVALID_VALUE)?;
        let gpu = driver.gpus.iter().position(|gpu| gpu.physical == usize::from(physical[0])).ok_or(INVALID_DEVICE)?;
        handle.set(Box::into_raw(Box::new(Allocation { file, len: len as usize, gpu })) as usize);
    }

    fn cuMemAddressReserve(address: Out<usize>, len: usize, _alignment: usize, _hint: usize, _flags: u64) {
        address.set(map(len, None));
    }

    fn cuMemAddressFree(address: usize, len: usize) {
        unmap(address, len);
    }

    fn cuMemMap(address: usize, len: usize, offset: usize, handle: usize, _flags: u64) {
        Some(Allocation::of(handle)).filter(|allocation| (offset, len) == (0, allocation.len)).ok_or(INVALID_VALUE)?.map_at(driver, address, 0);
    }

    fn cuMemUnmap(address: usize, _len: usize) {
        let region = driver.memory.lock().unwrap().0.remove(&address).ok_or(INVALID_VALUE)?;
        unmap(region.bytes, region.len);
    }

    fn cuMemSetAccess(address: usize, len: usize, description: Out<i32>, _count: usize) {
        let (gpu, mut memory) = (driver.gpu(description.nth(1))?, driver.memory.lock().unwrap());
        let region = memory.0.get_mut(&address).filter(|region| region.len == len).ok_or(INVALID_VALUE)?;
        if region.gpu != Some(gpu.index) && !driver.has_peers {
            return Err(INVALID_DEVICE);
        }
        region.access |= 1 << gpu.index;
    }

    fn cuMemHostRegister_v2(address: usize, len: usize, _flags: u32) {
        driver.current()?;
        let mut memory = driver.memory.lock().unwrap();
        if memory.is_known(address) {
            return Err(ALREADY_REGISTERED);
        }
        memory.0.insert(address, Region { len, bytes: address, gpu: None, access: u64::MAX });
        // SAFETY: this changes no contents. The real driver may do the same.
        unsafe { libc::madvise(address as *mut _, len, libc::MADV_DONTFORK) };
    }

    fn cuMemHostUnregister(address: usize) {
        driver.current()?.synchronise();
        driver.memory.lock().unwrap().0.remove(&address).ok_or(INVALID_VALUE)?;
    }

    fn cuMemHostGetDevicePointer_v2(on_gpu: Out<usize>, address: usize, _flags: u32) {
        driver.current()?;
        driver.memory.lock().unwrap().region(address).filter(|(_, region)| region.gpu.is_none()).ok_or(INVALID_VALUE)?;
        on_gpu.set(address);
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
