//! The driver's functions, structures and constants, as `cuda.h` has them. `tests/test_cuda_header.py` compares the two.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_void};

pub(super) type Status = c_int;
/// Any of the driver's opaque pointers: a context, a stream, an event, a module or a function.
pub(super) type Object = usize;
pub(super) type Address = u64;

pub(super) const SUCCESS: Status = 0;
pub(super) const ERROR_OUT_OF_MEMORY: Status = 2;
pub(super) const ERROR_NOT_INITIALIZED: Status = 3;
pub(super) const ERROR_NOT_READY: Status = 600;
pub(super) const ERROR_STREAM_CAPTURE_UNSUPPORTED: Status = 900;
pub(super) const ERROR_STREAM_CAPTURE_IMPLICIT: Status = 906;

pub(super) const STREAM_NON_BLOCKING: c_uint = 1;
pub(super) const STREAM_CAPTURE_MODE_RELAXED: c_int = 2;
pub(super) const EVENT_DISABLE_TIMING: c_uint = 2;
pub(super) const MEMHOSTREGISTER_PORTABLE: c_uint = 1;
pub(super) const MEMHOSTREGISTER_DEVICEMAP: c_uint = 2;
pub(super) const MEM_ALLOCATION_TYPE_PINNED: c_int = 1;
pub(super) const MEM_LOCATION_TYPE_DEVICE: c_int = 1;
pub(super) const MEM_ACCESS_FLAGS_PROT_READ: c_int = 1;
pub(super) const MEM_ACCESS_FLAGS_PROT_READWRITE: c_int = 3;
pub(super) const MEMORYTYPE_DEVICE: c_int = 2;
pub(super) const POINTER_ATTRIBUTE_MEMORY_TYPE: c_int = 2;
pub(super) const POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;
pub(super) const POINTER_ATTRIBUTE_ACCESS_FLAGS: c_int = 16;
pub(super) const POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE: c_int = 3;
pub(super) const MEM_ALLOC_GRANULARITY_MINIMUM: c_int = 0;
pub(super) const MEM_HANDLE_TYPE_WIN32: c_uint = 2;
pub(super) const DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: c_int = 102;
pub(super) const DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: c_int = 103;
pub(super) const DEVICE_ATTRIBUTE_HANDLE_TYPE_WIN32_HANDLE_SUPPORTED: c_int = 104;

#[repr(C)]
pub(super) struct MemLocation {
    pub kind: c_int,
    pub id: c_int,
}

#[repr(C)]
pub(super) struct MemAllocationProp {
    pub kind: c_int,
    pub requested_handle_types: c_uint,
    pub location: MemLocation,
    pub win32_handle_meta_data: *mut c_void,
    pub alloc_flags: [u8; 8],
}

#[repr(C)]
pub(super) struct MemAccessDesc {
    pub location: MemLocation,
    pub flags: c_int,
}

macro_rules! table {
    ($($name:ident($($argument:ty),*);)*) => {
        pub(super) struct Table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> Status,)*
            /// Absent before CUDA 12.5.
            pub cuCtxRecordEvent: Option<unsafe extern "C" fn(Object, Object) -> Status>,
        }

        impl Table {
            /// # Safety
            /// `library` must be a CUDA driver that is never unloaded.
            pub unsafe fn load(library: &libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: the signatures are those of `cuda.h`.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name))?,)*
                        cuCtxRecordEvent: library.get("cuCtxRecordEvent").ok().map(|symbol| *symbol),
                    })
                }
            }
        }
    };
}

table! {
    cuInit(c_uint);
    cuGetErrorString(Status, *mut *const c_char);
    cuDriverGetVersion(*mut c_int);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetUuid_v2(*mut [u8; 16], c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    cuDeviceTotalMem_v2(*mut usize, c_int);
    cuDeviceCanAccessPeer(*mut c_int, c_int, c_int);
    cuDevicePrimaryCtxRetain(*mut Object, c_int);
    cuDevicePrimaryCtxGetState(c_int, *mut c_uint, *mut c_int);
    cuCtxPushCurrent_v2(Object);
    cuCtxPopCurrent_v2(*mut Object);
    cuCtxGetDevice(*mut c_int);
    cuCtxSynchronize();
    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuStreamCreate(*mut Object, c_uint);
    cuStreamQuery(Object);
    cuStreamSynchronize(Object);
    cuStreamWaitEvent(Object, Object, c_uint);
    cuStreamIsCapturing(Object, *mut c_int);
    cuStreamWriteValue32_v2(Object, Address, u32, c_uint);
    cuEventCreate(*mut Object, c_uint);
    cuEventRecord(Object, Object);
    cuEventQuery(Object);
    cuEventDestroy_v2(Object);
    cuPointerGetAttribute(*mut c_void, c_int, Address);
    cuMemcpyAsync(Address, Address, usize, Object);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemAlloc_v2(*mut Address, usize);
    cuMemFree_v2(Address);
    cuMemHostRegister_v2(usize, usize, c_uint);
    cuMemHostUnregister(usize);
    cuMemHostGetDevicePointer_v2(*mut Address, usize, c_uint);
    cuMemGetAllocationGranularity(*mut usize, *const MemAllocationProp, c_int);
    cuMemCreate(*mut u64, usize, *const MemAllocationProp, u64);
    cuMemRelease(u64);
    cuMemExportToShareableHandle(*mut c_void, u64, c_uint, u64);
    cuMemImportFromShareableHandle(*mut u64, isize, c_uint);
    cuMemAddressReserve(*mut Address, usize, usize, Address, u64);
    cuMemAddressFree(Address, usize);
    cuMemMap(Address, usize, usize, u64, u64);
    cuMemUnmap(Address, usize);
    cuMemSetAccess(Address, usize, *const MemAccessDesc, usize);
    cuModuleLoadData(*mut Object, *const c_void);
    cuModuleGetFunction(*mut Object, Object, *const c_char);
    cuLaunchKernel(Object, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Object, *mut *mut c_void, *mut *mut c_void);
}
