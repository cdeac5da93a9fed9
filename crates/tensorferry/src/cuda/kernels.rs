//! Our two kernels, which copy what the driver's own copies cannot, or cannot quickly.

use std::ffi::{CStr, c_void};

use super::Stream;
use super::driver::call;
use super::gpu::{Bound, Once};
use crate::Result;

const GATHER: &str = concat!(include_str!("gather.ptx"), "\0");
const COPIES: &str = concat!(include_str!("copies.ptx"), "\0");
const THREADS: u32 = 256;
/// The length of `gather`'s `dims`: 64 dimensions longer than one overflow any address space.
const GATHER_RANK: usize = 65;
const GATHER_BLOCKS: u64 = 1 << 16;
/// The length of the `list` of `copies`, which fills the 4 KiB that a kernel's arguments may have.
const LIST: usize = 170;
/// The most blocks for one copy, and the bytes that each has at least.
const COPY_BLOCKS: usize = 128;
const BYTES_PER_BLOCK: usize = 16 << 10;
/// From this size a copy takes longer than queueing it does.
const LONG_COPY: usize = 16 << 20;
/// Fewer copies than this are quicker one by one, since a kernel makes the GPU switch to this process.
const MANY: usize = 16;

impl Bound {
    /// # Safety
    /// `arguments` must point to those of the kernel, and what it touches must stay valid until the stream has passed it.
    unsafe fn launch(
        &self,
        (kernel, image, name): (&Once, &str, &CStr),
        [columns, rows]: [u32; 2],
        arguments: &mut [*mut c_void],
        stream: Stream,
    ) -> Result<()> {
        let (table, none) = (self.gpu.table, std::ptr::null_mut());
        // SAFETY: the image and the name end in a NUL, and the rest is the caller's promise.
        unsafe {
            let kernel = kernel.get(|kernel| {
                let mut module = 0;
                call!(table, cuModuleLoadData(&mut module, image.as_ptr().cast()))?;
                call!(table, cuModuleGetFunction(kernel, module, name.as_ptr()))
            })?;
            call!(
                table,
                cuLaunchKernel(kernel, columns, rows, 1, THREADS, 1, 1, 0, stream.0, arguments.as_mut_ptr(), none)
            )
        }
    }

    /// Queues the packing of runs of `run` bytes, laid out by `dims` (size and stride, outermost first).
    ///
    /// # Safety
    /// As for [`Self::copy`]. This GPU must be able to address both sides.
    pub unsafe fn gather(
        &self,
        mut to: usize,
        mut from: usize,
        run: usize,
        dims: &[(usize, isize)],
        stream: Stream,
    ) -> Result<()> {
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
        let blocks = count.div_ceil(THREADS.into()).min(GATHER_BLOCKS) as u32;
        let mut arguments: [*mut c_void; 6] = [
            (&raw mut to).cast(),
            (&raw mut from).cast(),
            (&raw mut count).cast(),
            (&raw mut unit).cast(),
            (&raw mut rank).cast(),
            (&raw mut packed).cast(),
        ];
        // SAFETY: the arguments match the kernel's, and the caller vouches for the memory.
        unsafe { self.launch((&self.gpu.gather, GATHER, c"gather"), [blocks, 1], &mut arguments, stream) }
    }

    /// Queues copies, each given as its destination, its source and its length, in few launches if they are many.
    ///
    /// # Safety
    /// As for [`Self::gather`], and no two may overlap.
    pub unsafe fn copy_all(&self, copies: &[[usize; 3]], stream: Stream) -> Result<()> {
        let suits = |[to, from, len]: &[usize; 3]| (to | from).is_multiple_of(16) && *len < LONG_COPY;
        let are_many = copies.iter().filter(|copy| suits(copy)).count() >= MANY;
        let is_listed = |copy: &[usize; 3]| are_many && suits(copy);
        let listed: Vec<_> = copies.iter().copied().filter(is_listed).collect();
        // SAFETY: the argument matches the kernel's, and the caller vouches for the memory.
        unsafe {
            for batch in listed.chunks(LIST) {
                let mut list = [[0; 3]; LIST];
                list[..batch.len()].copy_from_slice(batch);
                let longest = batch.iter().map(|[.., len]: &[usize; 3]| *len).max().unwrap_or(0);
                let grid = [longest.div_ceil(BYTES_PER_BLOCK).clamp(1, COPY_BLOCKS) as u32, batch.len() as u32];
                self.launch((&self.gpu.copy_list, COPIES, c"copies"), grid, &mut [(&raw mut list).cast()], stream)?;
            }
            copies
                .iter()
                .filter(|copy| !is_listed(copy))
                .try_for_each(|&[to, from, len]| self.copy(to, from, len, stream))
        }
    }
}
