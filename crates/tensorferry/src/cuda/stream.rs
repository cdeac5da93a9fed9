//! Work that we queue on a caller's stream.

use std::ffi::c_void;

use super::driver::call;
use super::gpu::Bound;
use super::table;
use crate::{Error, Result};

const GATHER: &str = concat!(include_str!("gather.ptx"), "\0");
/// The length of the kernel's `dims`: 64 dimensions longer than one overflow any address space.
const GATHER_RANK: usize = 65;
const GATHER_THREADS: u32 = 256;
const GATHER_BLOCKS: u64 = 1 << 16;

/// A `CUstream` of a GPU's primary context. The default is the legacy default stream.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug, Default)]
pub struct Stream(pub(super) usize);

impl Stream {
    /// Wraps a stream handle.
    ///
    /// # Safety
    /// The stream must outlive every call that is given this value.
    pub unsafe fn from_raw(raw: usize) -> Self {
        // 1 is the explicit name of the legacy default stream.
        Self(if raw == 1 { 0 } else { raw })
    }
}

impl Bound {
    /// Whether work queued on `stream` would be captured into a graph, or break one, rather than run.
    pub fn is_capturing(&self, stream: Stream) -> Result<bool> {
        let mut status = 0;
        // SAFETY: the output is valid for a write.
        match unsafe { call!(self.gpu.table, cuStreamIsCapturing(stream.0, &mut status)) } {
            Err(Error::Cuda { code: table::ERROR_STREAM_CAPTURE_IMPLICIT, .. }) => Ok(true),
            asked => asked.map(|()| status != 0),
        }
    }

    pub fn refuse_capture(&self, stream: Stream) -> Result<()> {
        const TEXT: &str =
            "a CUDA tensor cannot be copied or sent during a CUDA graph capture; do it after the capture";
        if self.is_capturing(stream)? { Err(Error::Invalid(TEXT.into())) } else { Ok(()) }
    }

    /// A stream of our own, for copies that need wait for nothing of the caller's.
    pub fn own_stream(&self) -> Result<Stream> {
        self.gpu.copies.get(|stream| self.new_stream().map(|new| *stream = new.0)).map(Stream)
    }

    /// A stream that waits for no other, and is never destroyed.
    pub fn new_stream(&self) -> Result<Stream> {
        let mut stream = 0;
        // SAFETY: the output is valid for a write.
        unsafe { call!(self.gpu.table, cuStreamCreate(&mut stream, table::STREAM_NON_BLOCKING)) }
            .map(|()| Stream(stream))
    }

    /// Queues a copy of `len` bytes, each side being on a GPU or on the host.
    ///
    /// # Safety
    /// Both ranges must stay valid until the stream has passed the copy.
    pub unsafe fn copy(&self, to: usize, from: usize, len: usize, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.gpu.table, cuMemcpyAsync(to as u64, from as u64, len, stream.0)) }
    }

    /// Queues the packing of runs of `run` bytes, laid out by `dims` (size and stride, outermost first).
    ///
    /// # Safety
    /// As for [`Self::copy`]. This GPU must be able to address both sides.
    pub unsafe fn gather(
        &self,
        to: usize,
        from: usize,
        run: usize,
        dims: &[(usize, isize)],
        stream: Stream,
    ) -> Result<()> {
        let table = self.gpu.table;
        let kernel = self.gpu.gather.get(|kernel| {
            let mut module = 0;
            // SAFETY: the image and the name end in a NUL.
            unsafe {
                call!(table, cuModuleLoadData(&mut module, GATHER.as_ptr().cast()))?;
                call!(table, cuModuleGetFunction(kernel, module, c"gather".as_ptr()))
            }
        })?;
        let mut unit = 1u32
            << dims.iter().fold(to | from | run | 16, |bits, (_, stride)| bits | *stride as usize).trailing_zeros();
        let mut packed = [[0u64; 2]; GATHER_RANK];
        let inner = (run / unit as usize, unit as isize);
        let mut rank = 0u32;
        for (size, stride) in [inner].iter().chain(dims.iter().rev()).filter(|(size, _)| *size > 1) {
            packed[rank as usize] = [*size as u64, *stride as u64];
            rank += 1;
        }
        let mut count: u64 = packed[..rank as usize].iter().map(|[size, _]| size).product();
        let blocks = count.div_ceil(GATHER_THREADS.into()).min(GATHER_BLOCKS) as u32;
        let (mut to, mut from) = (to, from);
        let mut arguments: [*mut c_void; 6] = [
            (&raw mut to).cast(),
            (&raw mut from).cast(),
            (&raw mut count).cast(),
            (&raw mut unit).cast(),
            (&raw mut rank).cast(),
            (&raw mut packed).cast(),
        ];
        // SAFETY: the arguments match the kernel's, and the caller vouches for the memory.
        unsafe {
            call!(
                table,
                cuLaunchKernel(
                    kernel,
                    blocks,
                    1,
                    1,
                    GATHER_THREADS,
                    1,
                    1,
                    0,
                    stream.0,
                    arguments.as_mut_ptr(),
                    std::ptr::null_mut()
                )
            )
        }
    }

    /// Has the stream write `value` to pinned host memory, after all that is queued on it.
    ///
    /// # Safety
    /// The word must stay pinned, and be used for nothing else, until it is written.
    pub unsafe fn signal(&self, word: usize, value: u32, stream: Stream) -> Result<()> {
        let mut address = 0;
        // SAFETY: the caller's promise.
        unsafe {
            call!(self.gpu.table, cuMemHostGetDevicePointer_v2(&mut address, word, 0))?;
            call!(self.gpu.table, cuStreamWriteValue32_v2(stream.0, address, value, 0))
        }
    }

    pub fn synchronise(&self, stream: Stream) -> Result<()> {
        // SAFETY: the stream is valid by the promise of `Stream::from_raw`.
        unsafe { call!(self.gpu.table, cuStreamSynchronize(stream.0)) }
    }
}
