//! Initialisation, devices and contexts.

use std::cell::{Cell, RefCell};
use std::ffi::c_char;
use std::io::Write;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::sync::{Arc, Mutex, OnceLock};

use crate::memory::Memory;
use crate::streams::Stream;
use crate::{INVALID_CONTEXT, INVALID_DEVICE, NO_DEVICE, NOT_INITIALIZED, Out, Outcome, Status};

/// A visible GPU and its primary context, whose handle is its index plus one.
#[derive(Default)]
pub struct Gpu {
    pub index: usize,
    /// Its index on the machine.
    pub physical: usize,
    active: AtomicBool,
    /// The status that every call returns after a fault.
    pub fault: AtomicI32,
    /// The legacy default stream first.
    pub streams: Mutex<Vec<Arc<Stream>>>,
}

pub struct Driver {
    pub gpus: Vec<Gpu>,
    pub has_peers: bool,
    pub capacity: usize,
    pub memory: Mutex<Memory>,
    pid: u32,
}

static DRIVER: OnceLock<Driver> = OnceLock::new();

thread_local! {
    static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
    static CAPTURE_MODE: Cell<i32> = const { Cell::new(0) };
}

fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |text| text.parse().expect("a number"))
}

fn log(event: &str) {
    if let Some(path) = std::env::var_os("SIMULATED_LOG") {
        let file = std::fs::File::options().append(true).create(true).open(path);
        file.and_then(|mut file| file.write_all(format!("{} {event}\n", std::process::id()).as_bytes()))
            .expect("a writable log");
    }
}

impl Driver {
    fn new() -> Self {
        log("init");
        let count = setting("SIMULATED_GPUS", 4);
        let visible: Vec<usize> = match std::env::var("CUDA_VISIBLE_DEVICES") {
            Ok(list) => list.split(',').map_while(|index| index.parse().ok().filter(|index| *index < count)).collect(),
            Err(_) => (0..count).collect(),
        };
        Self {
            gpus: (0..).zip(visible).map(|(index, physical)| Gpu { index, physical, ..Gpu::default() }).collect(),
            has_peers: setting("SIMULATED_PEERS", 1) != 0,
            capacity: setting("SIMULATED_BYTES", 1 << 30),
            memory: Mutex::default(),
            pid: std::process::id(),
        }
    }

    pub fn enter(function: &str) -> Outcome<&'static Self> {
        let injected: Option<Status> = std::env::var("SIMULATED_FAIL")
            .ok()
            .and_then(|text| text.strip_prefix(function)?.strip_prefix(':')?.parse().ok());
        injected.map_or(Ok(()), Err)?;
        let driver = if function == "cuInit" { Some(DRIVER.get_or_init(Self::new)) } else { DRIVER.get() };
        match driver.filter(|driver| driver.pid == std::process::id()) {
            Some(driver) if !driver.gpus.is_empty() => Ok(driver),
            Some(_) if function == "cuInit" => Err(NO_DEVICE),
            _ => Err(NOT_INITIALIZED),
        }
    }

    pub fn gpu(&self, device: i32) -> Outcome<&Gpu> {
        self.gpus.get(device as usize).ok_or(INVALID_DEVICE)
    }

    pub fn context(&self, handle: usize) -> Outcome<&Gpu> {
        self.gpus.get(handle.wrapping_sub(1)).filter(|gpu| gpu.active.load(SeqCst)).ok_or(INVALID_CONTEXT)
    }

    /// The GPU of this thread's context, unless that has faulted.
    pub fn current(&self) -> Outcome<&Gpu> {
        let gpu = self.context(CONTEXTS.with_borrow(|stack| stack.last().copied().unwrap_or(0)))?;
        gpu.health().map(|()| gpu)
    }
}

impl Gpu {
    pub fn health(&self) -> Outcome {
        match self.fault.load(SeqCst) {
            0 => Ok(()),
            fault => Err(fault),
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorString(_status: Status, text: Out<*const c_char>) -> Status {
    text.set(c"simulated error".as_ptr());
    0
}

driver_functions! { driver;
    fn cuInit(_flags: u32) {}

    fn cuDeviceGetCount(count: Out<i32>) {
        count.set(driver.gpus.len() as i32);
    }

    fn cuDriverGetVersion(version: Out<i32>) {
        version.set(13000);
    }

    fn cuDeviceGetName(name: Out<[u8; 14]>, _room: i32, device: i32) {
        driver.gpu(device)?;
        name.set(*b"Simulated GPU\0");
    }

    fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: i32) {
        driver.gpu(device)?;
        bytes.set(driver.capacity);
    }

    // Only the flags for virtual memory management, and for this system's handles, are ever set.
    fn cuDeviceGetAttribute(value: Out<i32>, attribute: u32, device: i32) {
        driver.gpu(device)?;
        value.set(([102, 102 + crate::os::HANDLE_TYPE].contains(&attribute) && !crate::profile::has(crate::profile::NO_VMM)).into());
    }

    fn cuDeviceGet(device: Out<i32>, index: i32) {
        device.set(driver.gpu(index)?.index as i32);
    }

    fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: i32) {
        uuid.set([0xA0 + driver.gpu(device)?.physical as u8; 16]);
    }

    fn cuDeviceCanAccessPeer(can: Out<i32>, device: i32, peer: i32) {
        can.set((driver.gpu(device)?.index != driver.gpu(peer)?.index && driver.has_peers).into());
    }

    fn cuDevicePrimaryCtxRetain(context: Out<usize>, device: i32) {
        let gpu = driver.gpu(device)?;
        let mut streams = gpu.streams.lock().unwrap();
        if streams.is_empty() {
            streams.push(Stream::start(gpu));
            gpu.active.store(true, SeqCst);
            log(&format!("context {}", gpu.physical));
        }
        context.set(gpu.index + 1);
    }

    fn cuDevicePrimaryCtxGetState(device: i32, flags: Out<u32>, active: Out<i32>) {
        active.set(driver.gpu(device)?.active.load(SeqCst).into());
        flags.set(0);
    }

    fn cuCtxPushCurrent_v2(context: usize) {
        driver.context(context)?;
        CONTEXTS.with_borrow_mut(|stack| stack.push(context));
    }

    fn cuCtxPopCurrent_v2(context: Out<usize>) {
        context.set(CONTEXTS.with_borrow_mut(Vec::pop).ok_or(INVALID_CONTEXT)?);
    }

    fn cuCtxGetDevice(device: Out<i32>) {
        device.set(driver.current()?.index as i32);
    }

    fn cuThreadExchangeStreamCaptureMode(mode: Out<i32>) {
        mode.set(CAPTURE_MODE.replace(mode.get()));
    }
}
