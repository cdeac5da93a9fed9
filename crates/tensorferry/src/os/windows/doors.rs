//! Listing the names that listeners have, by the events that claim them.

use std::io;
use std::os::windows::io::AsRawHandle;
use std::ptr::null_mut;

use windows_sys::Wdk::Foundation::OBJECT_ATTRIBUTES;
use windows_sys::Wdk::Storage::FileSystem::{NtOpenDirectoryObject, NtQueryDirectoryObject};
use windows_sys::Wdk::System::SystemServices::DIRECTORY_QUERY;
use windows_sys::Win32::Foundation::{RtlNtStatusToDosError, UNICODE_STRING};

use super::{own, wide};

/// The names of every user's listeners, among others.
pub(crate) fn doors() -> io::Result<Vec<String>> {
    // Where the names that start with `Global\` are.
    let mut path = wide(r"\BaseNamedObjects");
    let len = 2 * (path.len() as u16 - 1);
    let path = UNICODE_STRING { Length: len, MaximumLength: len, Buffer: path.as_mut_ptr() };
    let attributes =
        OBJECT_ATTRIBUTES { Length: size_of::<OBJECT_ATTRIBUTES>() as u32, ObjectName: &path, ..Default::default() };
    // Room for an entry: its name and its type, and their texts of up to 64 KiB.
    let (mut raw, mut place, mut entry, mut names) = (null_mut(), 0, vec![0usize; 9 << 10], Vec::new());
    // SAFETY: the pointers are valid, the handle is new, and an entry starts with its name, whose text lies in the entry.
    unsafe {
        if let status @ ..0 = NtOpenDirectoryObject(&mut raw, DIRECTORY_QUERY, &attributes) {
            return Err(io::Error::from_raw_os_error(RtlNtStatusToDosError(status) as i32));
        }
        let (directory, room) = (own(raw)?, size_of_val(&entry[..]) as u32);
        while NtQueryDirectoryObject(
            directory.as_raw_handle(),
            entry.as_mut_ptr().cast(),
            room,
            1,
            0,
            &mut place,
            &mut 0,
        ) == 0
        {
            let name = entry.as_ptr().cast::<UNICODE_STRING>().read();
            names.push(String::from_utf16_lossy(std::slice::from_raw_parts(name.Buffer, usize::from(name.Length) / 2)));
        }
    }
    Ok(names)
}
