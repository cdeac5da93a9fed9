//! What users report of the drivers of Windows and WSL2.

/// The first legacy IPC export of an allocation zeroes all of it.
pub const ZEROING_EXPORT: &str = "zeroing-export";
/// The capability flags claim support, but importing another process's memory fails.
pub const IMPORT_FAILS: &str = "import-fails";
/// Importing another process's memory succeeds, and gives other memory, full of zeros.
pub const IMPORT_ZEROS: &str = "import-zeros";
/// Importing another process's memory never returns.
pub const IMPORT_HANGS: &str = "import-hangs";
/// The capability flags deny support, and creating memory for export fails.
pub const NO_VMM: &str = "no-vmm";
/// A process can pin [`PIN_LIMIT`] bytes at most.
pub const LIMITED_PINNING: &str = "limited-pinning";
/// A pinned page's address on the GPU is not its address on the host.
pub const SHIFTED_ADDRESSES: &str = "shifted-addresses";

pub const PIN_LIMIT: usize = 500_000_000;

pub fn has(fault: &str) -> bool {
    std::env::var("SIMULATED_PROFILE").is_ok_and(|faults| faults.split(',').any(|each| each == fault))
}

/// What is added to a pinned page's address to give its address on the GPU.
pub fn shift() -> usize {
    if has(SHIFTED_ADDRESSES) { 1 << 60 } else { 0 }
}
