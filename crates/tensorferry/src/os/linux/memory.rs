//! Nameless shared memory.

use std::io;
use std::ops::Range;
use std::path::Path;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::Handle;

pub(crate) use rustix::param::page_size;

/// Whether a segment counts against a limit of the system's from its creation until nobody maps it.
pub(crate) const COMMITS_UP_FRONT: bool = false;
/// What to tell the user when [`is_out_of_commit`].
pub(crate) const OUT_OF_COMMIT: &str = "the system has no memory left, in RAM or in its paging file";

/// Whether `error` says that the system will promise no more memory.
pub(crate) fn is_out_of_commit(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::OutOfMemory
}

/// Creates `len` bytes of zeroed memory that costs nothing until touched. Its size is sealed, so
/// no process can truncate it under another's mapping.
pub(crate) fn create_memory(len: usize) -> io::Result<Handle> {
    let handle = fs::memfd_create("tensorferry", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&handle, len as u64)?;
    fs::fcntl_add_seals(&handle, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(handle)
}

/// Shared memory mapped into this process. It needs no open handle.
pub(crate) struct Mapping {
    base: usize,
    len: usize,
}

impl Mapping {
    pub fn new(handle: &Handle, len: usize) -> io::Result<Self> {
        Self::of(handle, 0..len, MapFlags::SHARED)
    }

    /// Maps `bytes`, which start at a page, so that writes stay in this process.
    pub fn copy_on_write(handle: &Handle, bytes: Range<usize>) -> io::Result<Self> {
        Self::of(handle, bytes, MapFlags::PRIVATE | MapFlags::NORESERVE)
    }

    fn of(handle: &Handle, bytes: Range<usize>, flags: MapFlags) -> io::Result<Self> {
        if (fs::fstat(handle)?.st_size as u64) < bytes.end as u64 {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "it is smaller than its stated size"));
        }
        let (access, len) = (ProtFlags::READ | ProtFlags::WRITE, bytes.len());
        // SAFETY: the kernel picks an unused address.
        let base = unsafe { mm::mmap(std::ptr::null_mut(), len, access, flags, handle, bytes.start as u64) }?;
        let mapping = Self { base: base as usize, len };
        // A core dump would otherwise allocate every untouched page in order to write it out.
        mapping.advise(0..len, Advice::LinuxDontDump)?;
        Ok(mapping)
    }

    pub fn base(&self) -> usize {
        self.base
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Makes `len` mapped bytes at `address` usable, as here they all are.
    pub fn commit(_address: usize, _len: usize) -> io::Result<()> {
        Ok(())
    }

    /// Frees whole pages, for every process. They read as zeros afterwards.
    pub fn discard(&self, pages: Range<usize>) -> io::Result<()> {
        self.advise(pages, Advice::LinuxRemove)
    }

    /// Undoes what the CUDA driver does to memory that it pins: hide it from forked children.
    pub fn keep_across_fork(&self) -> io::Result<()> {
        self.advise(0..self.len, Advice::LinuxDoFork)
    }

    pub(super) fn hide_from_forks(&self) -> io::Result<()> {
        self.advise(0..self.len, Advice::LinuxDontFork)
    }

    /// Backs `len` mapped bytes at `address` with pages in one call, which is far cheaper than a fault a page.
    pub fn populate(address: usize, len: usize) {
        let start = address & !(page_size() - 1);
        // SAFETY: this advice changes no contents. If it fails, the pages are faulted in on use.
        let _ = unsafe { mm::madvise(start as *mut _, address + len - start, Advice::LinuxPopulateWrite) };
    }

    fn advise(&self, range: Range<usize>, advice: Advice) -> io::Result<()> {
        if range.end > self.len {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        // SAFETY: the range lies inside this mapping, and stays mapped.
        Ok(unsafe { mm::madvise((self.base + range.start) as *mut _, range.len(), advice) }?)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this object owns the range.
        let _ = unsafe { mm::munmap(self.base as *mut _, self.len) };
    }
}

/// The machine's memory, or the tightest limit of this process's control groups.
pub(crate) fn memory_limit() -> u64 {
    let info = rustix::system::sysinfo();
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_limit(&groups, Path::new("/sys/fs/cgroup")).unwrap_or(u64::MAX).min(info.totalram * u64::from(info.mem_unit))
}

fn cgroup_limit(groups: &str, root: &Path) -> Option<u64> {
    let limits = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (root, file) = match controllers {
            "" => (root.to_owned(), "memory.max"),
            "memory" => (root.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |level: &Path| std::fs::read_to_string(root.join(level).join(file)).ok()?.trim().parse().ok();
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(read).min()
    });
    limits.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_ancestor_limits_a_cgroup() {
        let root = std::env::temp_dir().join(format!("tensorferry-cgroup-{}", std::process::id()));
        for (file, limit) in
            [("a/memory.max", "700\n"), ("a/b/memory.max", "max\n"), ("memory/memory.limit_in_bytes", "900")]
        {
            std::fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            std::fs::write(root.join(file), limit).unwrap();
        }
        assert_eq!(cgroup_limit("0::/a/b\n", &root), Some(700));
        assert_eq!(cgroup_limit("3:cpu:/a\n4:memory:/docker/x\n", &root), Some(900));
        assert_eq!(cgroup_limit("0::/\n", &root), None);
        std::fs::remove_dir_all(root).unwrap();
    }
}
