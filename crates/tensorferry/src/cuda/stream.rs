//! Work that we queue on a caller's stream.

use super::driver::call;
use super::gpu::Bound;
use super::table;
use crate::{Error, Result};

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

    /// Its handle, which is zero for the legacy default stream.
    pub fn as_raw(self) -> usize {
        self.0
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
