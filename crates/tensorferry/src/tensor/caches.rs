//! Copies and hints that depend on how a processor's caches work.

use std::ptr::copy_nonoverlapping;

/// Copies a few kilobytes that another core has written, or will read.
///
/// # Safety
/// `to` must be writable for their length.
#[inline]
pub(crate) unsafe fn copy_between_cores(to: *mut u8, bytes: &[u8]) {
    /// For more, glibc uses `rep movsb`, which waits longer for another core's lines.
    const PIECE: usize = 2048;
    for (index, piece) in bytes.chunks(PIECE).enumerate() {
        // SAFETY: the caller's promise.
        unsafe { copy_nonoverlapping(piece.as_ptr(), to.add(index * PIECE), piece.len()) };
    }
}

/// Starts taking memory that is about to be written away from the other cores' caches.
#[allow(unused_variables)]
#[inline]
pub(crate) fn claim_lines(at: usize, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in (at..at + len).step_by(64) {
        // SAFETY: it never faults, and an x86-64 that lacks it does nothing.
        unsafe { std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags)) };
    }
}

/// Copies with stores that bypass the caches, which spares reading the destination first.
#[cfg(target_arch = "x86_64")]
pub(super) unsafe fn stream(to: *mut u8, from: *const u8, len: usize) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_stream_si128};
    // A cache line that gets both kinds of store is slow, so short runs take the ordinary kind alone.
    let head = if len < 1024 { len } else { to.align_offset(64) };
    let tail = len - (len - head) % 64;
    // SAFETY: the three parts divide the run, and the middle one is aligned.
    unsafe {
        copy_nonoverlapping(from, to, head);
        for line in (head..tail).step_by(64) {
            let (from, to) = (from.add(line).cast::<__m128i>(), to.add(line).cast::<__m128i>());
            let values = [0, 1, 2, 3].map(|lane| _mm_loadu_si128(from.add(lane)));
            (0..4).for_each(|lane| _mm_stream_si128(to.add(lane), values[lane]));
        }
        copy_nonoverlapping(from.add(tail), to.add(tail), len - tail);
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) unsafe fn stream(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: as in `walk`.
    unsafe { copy_nonoverlapping(from, to, len) }
}

/// Starts reading the beginning of a source that the hardware could not foresee, such as a batch's next sample.
#[allow(unused_variables)]
pub(super) fn prefetch(from: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..len.min(1024)).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 has the instruction, and it never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(offset).cast()) };
    }
}

/// Orders streaming stores before whatever publishes them.
pub(super) fn finish_streaming() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}
