//! Streams, events and the work queued on them. Every stream is non-blocking.

use std::ffi::CStr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::driver::{Driver, Gpu};
use crate::{CAPTURE_INVALIDATED, CAPTURE_UNSUPPORTED, INVALID_HANDLE, INVALID_VALUE, NOT_READY, Out, Outcome};

type Work = Box<dyn FnOnce() -> Outcome + Send>;

/// A stream's capture status, as `cuStreamIsCapturing` reports it.
const CAPTURING: i32 = 1;
const BROKEN: i32 = 2;
/// A function's handle is its module's, plus this for each kernel before it.
const KERNEL: usize = 1 << 16;

pub struct Stream {
    gpu: &'static Gpu,
    /// With the count of work queued so far.
    queue: Mutex<(Sender<Work>, u64)>,
    done: Arc<AtomicU64>,
    capture: AtomicI32,
}

/// A count of finished work that a stream has yet to reach.
#[derive(Clone)]
struct Point(Arc<AtomicU64>, u64);

struct Event(&'static Gpu, Mutex<Vec<Point>>);

fn have_passed(points: &[Point]) -> bool {
    points.iter().all(|point| point.0.load(SeqCst) >= point.1)
}

fn wait_for(points: &[Point]) {
    while !have_passed(points) {
        std::thread::sleep(Duration::from_micros(50));
    }
}

impl Stream {
    pub fn start(gpu: &'static Gpu) -> Arc<Self> {
        let ((sender, receiver), done) = (channel::<Work>(), Arc::new(AtomicU64::new(0)));
        let stream = Arc::new(Self { gpu, queue: Mutex::new((sender, 0)), done: done.clone(), capture: 0.into() });
        std::thread::spawn(move || {
            for work in receiver {
                if let Err(fault) = gpu.health().and_then(|()| work()) {
                    gpu.fault.store(fault, SeqCst);
                }
                done.fetch_add(1, SeqCst);
            }
        });
        stream
    }

    /// Captured work is dropped: nothing here launches a graph.
    fn push(&self, work: impl FnOnce() -> Outcome + Send + 'static) {
        if self.capture.load(SeqCst) == 0 {
            let mut queue = self.queue.lock().unwrap();
            queue.1 += 1;
            queue.0.send(Box::new(work)).expect("the stream's thread never ends");
        }
    }

    fn end(&self) -> Point {
        Point(self.done.clone(), self.queue.lock().unwrap().1)
    }
}

impl Gpu {
    fn ends(&self) -> Vec<Point> {
        self.streams.lock().unwrap().iter().map(|stream| stream.end()).collect()
    }

    pub fn synchronise(&self) {
        wait_for(&self.ends());
    }

    /// What a call that covers the whole context does to captures.
    fn break_captures(&self) -> Outcome {
        let streams = self.streams.lock().unwrap();
        let broken = streams
            .iter()
            .filter(|stream| stream.capture.compare_exchange(CAPTURING, BROKEN, SeqCst, SeqCst).is_ok())
            .count();
        if broken == 0 { Ok(()) } else { Err(CAPTURE_UNSUPPORTED) }
    }
}

impl Driver {
    fn stream(&self, handle: usize) -> Outcome<Arc<Stream>> {
        if handle <= 2 {
            return Ok(self.current()?.streams.lock().unwrap()[0].clone());
        }
        let find = |gpu: &Gpu| {
            gpu.streams.lock().unwrap().iter().find(|stream| Arc::as_ptr(stream) as usize == handle).cloned()
        };
        let stream = self.gpus.iter().find_map(find).ok_or(INVALID_HANDLE)?;
        stream.gpu.health().map(|()| stream)
    }

    /// Copies on behalf of `gpu`. Memory that the driver does not know is the host's, if `pageable` allows that.
    fn copy(&self, gpu: &Gpu, to: usize, from: usize, len: usize, pageable: bool) -> Outcome {
        let memory = self.memory.lock().unwrap();
        let find = |address, writes| {
            if pageable && !memory.is_known(address) {
                Ok(address as *mut u8)
            } else {
                memory.resolve(gpu, address, len, writes)
            }
        };
        // SAFETY: both ranges are mapped, or are host memory that the caller is waiting on.
        unsafe { std::ptr::copy(find(from, false)?, find(to, true)?, len) };
        Ok(())
    }
}

fn event(handle: usize) -> &'static Event {
    // SAFETY: a handle is a leaked box, until it is destroyed.
    unsafe { &*(handle as *const Event) }
}

driver_functions! { driver;
    fn cuStreamCreate(handle: Out<usize>, _flags: u32) {
        let stream = Stream::start(driver.current()?);
        handle.set(Arc::as_ptr(&stream) as usize);
        stream.gpu.streams.lock().unwrap().push(stream.clone());
    }

    fn cuStreamQuery(stream: usize) {
        have_passed(&[driver.stream(stream)?.end()]).then_some(()).ok_or(NOT_READY)?;
    }

    fn cuStreamSynchronize(stream: usize) {
        let stream = driver.stream(stream)?;
        wait_for(&[stream.end()]);
        stream.gpu.health()?;
    }

    fn cuCtxSynchronize() {
        driver.current()?.break_captures()?;
        driver.current()?.synchronise();
        driver.current()?;
    }

    fn cuStreamBeginCapture_v2(stream: usize, _mode: i32) {
        driver.stream(stream)?.capture.store(CAPTURING, SeqCst);
    }

    fn cuStreamEndCapture(stream: usize, _graph: usize) {
        (driver.stream(stream)?.capture.swap(0, SeqCst) == CAPTURING).then_some(()).ok_or(CAPTURE_INVALIDATED)?;
    }

    fn cuStreamIsCapturing(stream: usize, status: Out<i32>) {
        status.set(driver.stream(stream)?.capture.load(SeqCst));
    }

    fn cuEventCreate(handle: Out<usize>, _flags: u32) {
        handle.set(Box::into_raw(Box::new(Event(driver.current()?, Mutex::default()))) as usize);
    }

    fn cuEventDestroy_v2(handle: usize) {
        // SAFETY: a handle is a leaked box.
        drop(unsafe { Box::from_raw(handle as *mut Event) });
    }

    fn cuEventRecord(handle: usize, stream: usize) {
        let stream = Some(driver.stream(stream)?).filter(|stream| stream.gpu.index == event(handle).0.index).ok_or(INVALID_HANDLE)?;
        *event(handle).1.lock().unwrap() = vec![stream.end()];
    }

    fn cuCtxRecordEvent(context: usize, handle: usize) {
        let gpu = driver.context(context)?;
        gpu.health().and_then(|()| gpu.break_captures())?;
        *event(handle).1.lock().unwrap() = gpu.ends();
    }

    fn cuEventQuery(handle: usize) {
        event(handle).0.health()?;
        have_passed(&event(handle).1.lock().unwrap()).then_some(()).ok_or(NOT_READY)?;
    }

    fn cuStreamWaitEvent(stream: usize, handle: usize, _flags: u32) {
        let points = event(handle).1.lock().unwrap().clone();
        driver.stream(stream)?.push(move || {
            wait_for(&points);
            Ok(())
        });
    }

    fn cuLaunchHostFunc(stream: usize, function: extern "C" fn(usize), argument: usize) {
        driver.stream(stream)?.push(move || {
            function(argument);
            Ok(())
        });
    }

    fn cuMemcpyAsync(to: usize, from: usize, len: usize, stream: usize) {
        let stream = driver.stream(stream)?;
        let (gpu, pageable) = (stream.gpu, [to, from].iter().any(|address| !driver.memory.lock().unwrap().is_known(*address)));
        stream.push(move || driver.copy(gpu, to, from, len, pageable));
        if pageable {
            wait_for(&[stream.end()]);
        }
    }

    fn cuStreamWriteValue32_v2(stream: usize, address: usize, value: u32, _flags: u32) {
        let stream = driver.stream(stream)?;
        let (gpu, address) = (stream.gpu, address.wrapping_sub(crate::profile::shift()));
        driver.memory.lock().unwrap().resolve(gpu, address, 4, true).map_err(|_| INVALID_VALUE)?;
        stream.push(move || driver.copy(gpu, address, &raw const value as usize, 4, true));
    }

    fn cuModuleLoadData(module: Out<usize>, _image: usize) {
        module.set(driver.current()?.index + 1);
    }

    fn cuModuleGetFunction(function: Out<usize>, module: usize, name: *const std::ffi::c_char) {
        // SAFETY: the name ends in a NUL.
        let name = unsafe { CStr::from_ptr(name) };
        function.set(module + KERNEL * [c"gather", c"copies"].iter().position(|known| *known == name).ok_or(INVALID_VALUE)?);
    }

    // The two kernels that there are: `gather.ptx` and `copies.ptx`.
    fn cuLaunchKernel(function: usize, _x: u32, rows: u32, _z: u32, _tx: u32, _ty: u32, _tz: u32, _shared: u32, stream: usize, arguments: Out<usize>, _extra: usize) {
        let stream = Some(driver.stream(stream)?).filter(|stream| stream.gpu.index + 1 == function % KERNEL).ok_or(INVALID_HANDLE)?;
        if function / KERNEL == 1 {
            let (gpu, list): (_, Vec<_>) = (stream.gpu, (0..rows as usize).map(|row| Out(arguments.get() as *mut [usize; 3]).nth(row)).collect());
            stream.push(move || list.into_iter().try_for_each(|[to, from, len]| driver.copy(gpu, to, from, len, false)));
            return Ok(());
        }
        let [to, from, count] = [0, 1, 2].map(|index| Out(arguments.nth(index) as *mut usize).get());
        let [unit, rank] = [3, 4].map(|index| Out(arguments.nth(index) as *mut u32).get() as usize);
        let (gpu, dims): (_, Vec<_>) = (stream.gpu, (0..rank).map(|dim| Out(arguments.nth(5) as *mut [usize; 2]).nth(dim)).collect());
        stream.push(move || {
            (0..count).try_for_each(|index| {
                let digit = |(rest, at): (usize, usize), [size, stride]: &[usize; 2]| (rest / size, at.wrapping_add(stride.wrapping_mul(rest % size)));
                driver.copy(gpu, to + index * unit, dims.iter().fold((index, from), digit).1, unit, false)
            })
        });
    }
}
