//! Ordering one stream after another.

use super::driver::call;
use super::table::{self, Object};
use super::{Gpu, Stream};
use crate::Result;

/// A point in a stream's work.
pub(crate) struct Event {
    gpu: &'static Gpu,
    raw: Object,
}

impl Event {
    /// The end of what is queued on `stream`; nothing if the GPU has no context, and so no work,
    /// or if the stream is being captured, and so runs none.
    pub fn record(gpu: &'static Gpu, stream: Stream) -> Result<Option<Self>> {
        if !gpu.is_active() {
            return Ok(None);
        }
        let (bound, mut raw) = (gpu.bind()?, 0);
        if bound.is_capturing(stream)? {
            return Ok(None);
        }
        // SAFETY: the output is valid for a write, and the event and the stream belong to the current context.
        unsafe {
            call!(gpu.table, cuEventCreate(&mut raw, table::EVENT_DISABLE_TIMING))?;
            let event = Self { gpu, raw };
            call!(gpu.table, cuEventRecord(raw, stream.0)).map(|()| Some(event))
        }
    }

    /// Whether the stream has passed this point, or never will.
    pub fn has_ended(&self) -> bool {
        // SAFETY: the event belongs to the current context.
        !self
            .gpu
            .bind()
            .is_ok_and(|_bound| unsafe { (self.gpu.table.cuEventQuery)(self.raw) } == table::ERROR_NOT_READY)
    }

    /// Has later work on `stream` wait for this point. A capture cannot depend on work outside it, so it is left alone.
    pub fn hold_back(&self, stream: Stream) -> Result<()> {
        let bound = self.gpu.bind()?;
        if bound.is_capturing(stream)? {
            return Ok(());
        }
        // SAFETY: both belong to the current context.
        unsafe { call!(self.gpu.table, cuStreamWaitEvent(stream.0, self.raw, 0)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let Ok(_bound) = self.gpu.bind() else { return };
        // SAFETY: this object owns the event. Streams that wait for it are not affected.
        unsafe { (self.gpu.table.cuEventDestroy_v2)(self.raw) };
    }
}
