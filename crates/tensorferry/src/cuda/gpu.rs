//! One GPU and its primary context.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::sync::OnceLock;

use super::driver::{Driver, call};
use super::table::{self, Object, Table};
use crate::{Error, Result, os};

pub(crate) struct Gpu {
    pub(super) table: &'static Table,
    pub(super) device: c_int,
    pub index: u32,
    pub uuid: [u8; 16],
    /// Retained on first use and never released, like the objects in it.
    context: Once,
    /// Covers all the work that the context had at the last [`Gpu::mark`].
    mark: Once,
    /// Always idle, so that asking about it reports nothing but a fault.
    probe: Once,
    pub(super) copies: Once,
    pub(super) gather: Once,
    pub(super) copy_list: Once,
    pub(super) knowledge: super::transport::Knowledge,
}

/// A driver object that is made at most once. A failure to make it is not remembered.
#[derive(Default)]
pub(super) struct Once(OnceLock<Object>);

impl Once {
    pub fn get(&self, make: impl FnOnce(&mut Object) -> Result<()>) -> Result<Object> {
        if let Some(object) = self.0.get() {
            return Ok(*object);
        }
        os::without_fork(|| {
            let mut object = 0;
            make(&mut object)?;
            Ok(*self.0.get_or_init(|| object))
        })
    }
}

/// A GPU's context, current on this thread until dropped.
pub(crate) struct Bound {
    pub gpu: &'static Gpu,
    capture_mode: c_int,
    _this_thread: PhantomData<*const ()>,
}

impl Gpu {
    pub(super) fn new(table: &'static Table, index: c_int) -> Result<Self> {
        let (mut device, mut uuid) = (0, [0; 16]);
        // SAFETY: both outputs are valid for writes.
        unsafe {
            call!(table, cuDeviceGet(&mut device, index))?;
            call!(table, cuDeviceGetUuid_v2(&mut uuid, device))?;
        }
        let [context, mark, probe, copies, gather, copy_list] = Default::default();
        Ok(Self {
            table,
            device,
            index: index as u32,
            uuid,
            context,
            mark,
            probe,
            copies,
            gather,
            copy_list,
            knowledge: Default::default(),
        })
    }

    pub fn by_index(index: u32) -> Result<&'static Self> {
        let gpus = &Driver::get()?.gpus;
        gpus.get(index as usize)
            .ok_or_else(|| Error::NoCuda(format!("there is no cuda:{index}: this process sees {} GPU(s)", gpus.len())))
    }

    pub fn by_uuid(uuid: [u8; 16]) -> Result<&'static Self> {
        Driver::get()?.gpus.iter().find(|gpu| gpu.uuid == uuid).ok_or_else(|| {
            Error::NoCuda(format!("{} is not visible to this process; check CUDA_VISIBLE_DEVICES", spell(uuid)))
        })
    }

    /// Whether this very process, and not only a parent that forked it, has used the driver.
    pub fn in_use() -> bool {
        Driver::in_use().is_some()
    }

    /// The GPUs on which this process has a context, whoever made it; none if we never used the driver.
    pub fn active() -> impl Iterator<Item = &'static Self> {
        Self::active_among(|_| true)
    }

    pub fn active_among(among: impl Fn(&&Self) -> bool) -> impl Iterator<Item = &'static Self> {
        Driver::in_use().into_iter().flat_map(|driver| &driver.gpus).filter(move |gpu| among(gpu) && gpu.is_active())
    }

    pub fn is_active(&self) -> bool {
        let (mut flags, mut active) = (0, 0);
        // SAFETY: both outputs are valid for writes.
        unsafe { call!(self.table, cuDevicePrimaryCtxGetState(self.device, &mut flags, &mut active)) }.is_ok()
            && active != 0
    }

    fn context(&self) -> Result<Object> {
        // SAFETY: the output is valid for a write.
        self.context.get(|context| unsafe { call!(self.table, cuDevicePrimaryCtxRetain(context, self.device)) })
    }

    /// Makes the context current, creating it if need be. Meanwhile this thread's calls cannot
    /// disturb a graph capture by another thread.
    pub fn bind(&'static self) -> Result<Bound> {
        Driver::get()?;
        // SAFETY: the context is retained, and the mode is valid for a read and a write.
        unsafe {
            call!(self.table, cuCtxPushCurrent_v2(self.context()?))?;
            let mut bound =
                Bound { gpu: self, capture_mode: table::STREAM_CAPTURE_MODE_RELAXED, _this_thread: PhantomData };
            (self.table.cuThreadExchangeStreamCaptureMode)(&mut bound.capture_mode);
            Ok(bound)
        }
    }

    /// Whether [`Self::mark`] has to wait for the GPU, as it does on drivers before CUDA 12.5.
    pub fn marks_by_waiting(&self) -> bool {
        self.table.cuCtxRecordEvent.is_none()
    }

    /// Marks all the work queued so far, on every stream. It breaks any graph capture in progress.
    /// Says whether [`Self::passed_mark`] now speaks of that work.
    pub fn mark(&'static self) -> bool {
        let marked = self.bind().and_then(|_bound| {
            // SAFETY: the context is current, and the event belongs to it.
            unsafe {
                let event =
                    self.mark.get(|event| call!(self.table, cuEventCreate(event, table::EVENT_DISABLE_TIMING)))?;
                match self.table.cuCtxRecordEvent {
                    Some(record) => self.table.check("cuCtxRecordEvent", record(self.context()?, event)),
                    None => call!(self.table, cuCtxSynchronize()),
                }
            }
        });
        match marked {
            Ok(()) => true,
            Err(Error::Cuda { code: table::ERROR_STREAM_CAPTURE_UNSUPPORTED, .. }) => false,
            Err(_) => self.has_faulted(),
        }
    }

    /// Whether the marked work has ended, by finishing or by a fault.
    pub fn passed_mark(&'static self) -> bool {
        let (Some(event), Ok(_bound)) = (self.mark.0.get(), self.bind()) else { return self.has_faulted() };
        // SAFETY: the event belongs to the current context.
        match unsafe { (self.table.cuEventQuery)(*event) } {
            table::SUCCESS => true,
            table::ERROR_NOT_READY => false,
            _ => self.has_faulted(),
        }
    }

    /// Whether a fault has ended all work in the context, for good.
    pub fn has_faulted(&'static self) -> bool {
        let probed = self.bind().and_then(|_bound| {
            // SAFETY: the context is current, and the stream belongs to it.
            unsafe {
                let stream =
                    self.probe.get(|stream| call!(self.table, cuStreamCreate(stream, table::STREAM_NON_BLOCKING)))?;
                call!(self.table, cuStreamQuery(stream))
            }
        });
        matches!(probed, Err(Error::Cuda { code, .. }) if ![table::ERROR_NOT_READY, table::ERROR_OUT_OF_MEMORY].contains(&code))
    }
}

/// A UUID as NVIDIA's tools write it.
pub(crate) fn spell(uuid: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    ["GPU", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

impl Drop for Bound {
    fn drop(&mut self) {
        let mut popped = 0;
        // SAFETY: this undoes `bind`, on the same thread.
        unsafe {
            (self.gpu.table.cuThreadExchangeStreamCaptureMode)(&mut self.capture_mode);
            (self.gpu.table.cuCtxPopCurrent_v2)(&mut popped);
        }
    }
}
