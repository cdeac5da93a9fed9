//! Shared memory and address space on Windows.

use std::os::windows::io::{AsRawHandle, BorrowedHandle, HandleOrNull, IntoRawHandle, OwnedHandle};
use std::ptr::null;

use windows_sys::Win32::Foundation::INVALID_HANDLE_VALUE;
use windows_sys::Win32::System::Memory::{
    CreateFileMappingW, FILE_MAP_WRITE, MEM_RELEASE, MEM_RESERVE, MEMORY_MAPPED_VIEW_ADDRESS, MapViewOfFile,
    PAGE_NOACCESS, PAGE_READWRITE, UnmapViewOfFile, VirtualAlloc, VirtualFree,
};

pub type Exported = isize;
pub const HANDLE_TYPE: u32 = 2;

pub struct Section(OwnedHandle);

impl Section {
    pub fn new(len: usize) -> Option<Self> {
        let (high, low) = ((len >> 32) as u32, len as u32);
        // SAFETY: the handle is new.
        unsafe {
            let raw = CreateFileMappingW(INVALID_HANDLE_VALUE, null(), PAGE_READWRITE, high, low, null());
            HandleOrNull::from_raw_handle(raw).try_into().ok().map(Self)
        }
    }

    pub fn export(&self) -> Option<Exported> {
        self.0.try_clone().ok().map(|handle| handle.into_raw_handle() as isize)
    }

    pub fn import(exported: isize) -> Option<Self> {
        // SAFETY: the caller of the driver keeps the handle open during the call.
        unsafe { BorrowedHandle::borrow_raw(exported as *mut _) }.try_clone_to_owned().ok().map(Self)
    }

    pub fn map(&self, len: usize) -> Option<usize> {
        // SAFETY: the system picks an unused address.
        let view = unsafe { MapViewOfFile(self.0.as_raw_handle(), FILE_MAP_WRITE, 0, 0, len) };
        Some(view.Value as usize).filter(|address| *address != 0)
    }
}

pub fn unmap(address: usize, _len: usize) {
    // SAFETY: the view came from `map`.
    unsafe { UnmapViewOfFile(MEMORY_MAPPED_VIEW_ADDRESS { Value: address as *mut _ }) };
}

pub fn reserve(len: usize) -> usize {
    // SAFETY: the system picks an unused address.
    unsafe { VirtualAlloc(null(), len, MEM_RESERVE, PAGE_NOACCESS) as usize }
}

pub fn unreserve(address: usize, _len: usize) {
    // SAFETY: the range came from `reserve`.
    unsafe { VirtualFree(address as *mut _, 0, MEM_RELEASE) };
}

pub fn hide_from_forks(_address: usize, _len: usize) {}
