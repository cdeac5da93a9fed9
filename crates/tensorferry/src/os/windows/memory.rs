//! Nameless shared memory: sections of the paging file.
//!
//! A section starts with a page that holds a random number, by which processes name the words in it.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::windows::io::AsRawHandle;
use std::ptr::null;
use std::sync::LazyLock;

use windows_sys::Win32::Foundation::{
    ERROR_COMMITMENT_LIMIT, ERROR_COMMITMENT_MINIMUM, ERROR_NO_SYSTEM_RESOURCES, ERROR_NOT_ENOUGH_MEMORY,
    INVALID_HANDLE_VALUE,
};
use windows_sys::Win32::System::Memory::{
    CreateFileMappingW, FILE_MAP, FILE_MAP_COPY, FILE_MAP_WRITE, MEM_COMMIT, MEM_RESET, MEMORY_MAPPED_VIEW_ADDRESS,
    MapViewOfFile, PAGE_READWRITE, SEC_COMMIT, SEC_RESERVE, UnmapViewOfFile, VirtualAlloc,
};
use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};

use super::{Handle, check, is, own};
use crate::os::Guarded;

const PAGE: usize = 4096;
/// Views start at multiples of this.
const GRANULARITY: usize = 64 << 10;

/// Whether a segment counts against a limit of the system's from its creation until nobody maps it.
pub(crate) const COMMITS_UP_FRONT: bool = true;
/// What to tell the user when [`is_out_of_commit`].
pub(crate) const OUT_OF_COMMIT: &str =
    "Windows has reached its commit limit, which is the size of the RAM and the paging file together";

/// The shared views, by their base: the length, and the section's number.
static VIEWS: Guarded<BTreeMap<usize, (usize, u128)>> = Guarded::new(BTreeMap::new());

pub(crate) fn page_size() -> usize {
    PAGE
}

/// Whether `error` says that the system will promise no more memory.
pub(crate) fn is_out_of_commit(error: &io::Error) -> bool {
    let codes = [ERROR_COMMITMENT_LIMIT, ERROR_COMMITMENT_MINIMUM, ERROR_NO_SYSTEM_RESOURCES, ERROR_NOT_ENOUGH_MEMORY];
    codes.into_iter().any(|code| is(error, code))
}

/// Creates `len` bytes of zeroed memory.
pub(crate) fn create_memory(len: usize) -> io::Result<Handle> {
    if crate::testing::exceeds_commit_limit(|| {
        VIEWS.with(|views| views.values().map(|view| view.0).filter(|len| *len < 512 << 20).sum::<usize>()) + len
    }) {
        return Err(io::Error::from_raw_os_error(ERROR_COMMITMENT_LIMIT as i32));
    }
    create(len, SEC_COMMIT)
}

/// Creates `len` bytes of zeroed memory, which may be touched only where some process has called [`Mapping::commit`].
pub(crate) fn reserve_memory(len: usize) -> io::Result<Handle> {
    create(len, SEC_RESERVE)
}

fn create(len: usize, kind: u32) -> io::Result<Handle> {
    let (size, number) = ((PAGE + len) as u64, crate::os::random()?);
    // SAFETY: the handle is new, and the page that is written is mapped and committed.
    unsafe {
        let (high, low) = ((size >> 32) as u32, size as u32);
        let handle = own(CreateFileMappingW(INVALID_HANDLE_VALUE, null(), PAGE_READWRITE | kind, high, low, null()))?;
        let header = Mapping::of(&handle, 0..PAGE, FILE_MAP_WRITE)?;
        Mapping::commit(header.base, PAGE)?;
        (header.base as *mut u128).write(number);
        Ok(handle)
    }
}

/// The number of the section that `address` is in, and its offset there.
pub(super) fn locate(address: usize) -> Option<(u128, usize)> {
    VIEWS.with(|views| {
        let (base, (len, section)) = views.range(..=address).next_back()?;
        (address - base < *len).then_some((*section, address - base))
    })
}

/// Shared memory mapped into this process. It needs no open handle.
pub(crate) struct Mapping {
    view: usize,
    base: usize,
    len: usize,
}

impl Mapping {
    pub fn new(handle: &Handle, len: usize) -> io::Result<Self> {
        let mapping = Self::of(handle, PAGE..PAGE + len, FILE_MAP_WRITE)?;
        // SAFETY: the view starts with the section's first page.
        let section = unsafe { (mapping.view as *const u128).read() };
        VIEWS.with(|views| views.insert(mapping.base, (len, section)));
        Ok(mapping)
    }

    /// Maps `bytes`, which start at a page, so that writes stay in this process.
    pub fn copy_on_write(handle: &Handle, bytes: Range<usize>) -> io::Result<Self> {
        Self::of(handle, PAGE + bytes.start..PAGE + bytes.end, FILE_MAP_COPY)
    }

    /// The system refuses `bytes` that go past the section's end.
    fn of(handle: &Handle, bytes: Range<usize>, access: FILE_MAP) -> io::Result<Self> {
        let start = bytes.start / GRANULARITY * GRANULARITY;
        let (high, low) = ((start as u64 >> 32) as u32, start as u32);
        // SAFETY: the system picks an unused address.
        let view =
            unsafe { MapViewOfFile(handle.as_raw_handle(), access, high, low, bytes.end - start) }.Value as usize;
        check((view != 0).into())?;
        Ok(Self { view, base: view + (bytes.start - start), len: bytes.len() })
    }

    pub fn base(&self) -> usize {
        self.base
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Makes `len` mapped bytes at `address` usable, for every process. Those that were usable keep their contents.
    pub fn commit(address: usize, len: usize) -> io::Result<()> {
        // SAFETY: this changes no contents.
        check((!unsafe { VirtualAlloc(address as *const _, len, MEM_COMMIT, PAGE_READWRITE) }.is_null()).into())
    }

    /// Lets the system drop whole pages rather than write them to the paging file. They stay committed.
    pub fn discard(&self, pages: Range<usize>) -> io::Result<()> {
        if pages.end > self.len {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        // SAFETY: the range lies inside this mapping, and stays mapped.
        let reset =
            unsafe { VirtualAlloc((self.base + pages.start) as *const _, pages.len(), MEM_RESET, PAGE_READWRITE) };
        check((!reset.is_null()).into())
    }

    pub fn keep_across_fork(&self) -> io::Result<()> {
        Ok(())
    }

    /// Windows has no call that backs untouched pages in bulk.
    pub fn populate(_address: usize, _len: usize) {}
}

impl Drop for Mapping {
    fn drop(&mut self) {
        VIEWS.with(|views| views.remove(&self.base));
        // SAFETY: this object owns the view.
        unsafe { UnmapViewOfFile(MEMORY_MAPPED_VIEW_ADDRESS { Value: self.view as *mut _ }) };
    }
}

fn status() -> MEMORYSTATUSEX {
    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: the output is valid for a write, and has its length, so the call cannot fail.
    unsafe { GlobalMemoryStatusEx(&mut status) };
    status
}

/// The machine's memory.
pub(crate) fn memory_limit() -> u64 {
    static TOTAL: LazyLock<u64> = LazyLock::new(|| status().ullTotalPhys);
    *TOTAL
}

/// The limits of this system that a group can run into, by name.
pub fn limits() -> Vec<(&'static str, u64)> {
    vec![
        ("memory_bytes", memory_limit()),
        ("commit_limit_bytes", status().ullTotalPageFile),
        ("commit_available_bytes", status().ullAvailPageFile),
        ("pin_budget_bytes", super::pin_budget() as u64),
    ]
}
