//! Memory that someone else may write at any moment.
#![allow(unsafe_code)]

use core::marker::PhantomData;
use core::mem::MaybeUninit;
use core::ops::Range;
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicU32, AtomicU64};

use weft_abi::Plain;

/// A range of bytes that is only ever copied or accessed atomically, never borrowed.
///
/// To act on its contents, take a copy with [`Shared::read`] or an atomic load, and check that.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Shared<'a> {
    start: NonNull<u8>,
    len: usize,
    memory: PhantomData<&'a [AtomicU64]>,
}

// SAFETY: the type assumes other writers already.
unsafe impl Send for Shared<'_> {}
// SAFETY: as above.
unsafe impl Sync for Shared<'_> {}

impl Default for Shared<'_> {
    #[inline(always)]
    fn default() -> Self {
        Self::from_words(&[])
    }
}

impl<'a> Shared<'a> {
    /// # Safety
    /// The range stays mapped and writable for `'a`, and nothing borrows it meanwhile.
    #[inline(always)]
    pub const unsafe fn from_raw(start: NonNull<u8>, len: usize) -> Self {
        Self {
            start,
            len,
            memory: PhantomData,
        }
    }

    #[inline(always)]
    pub fn from_words(words: &'a [AtomicU64]) -> Self {
        // SAFETY: atomics may be written through a shared reference.
        unsafe { Self::from_raw(NonNull::from(words).cast(), size_of_val(words)) }
    }

    #[inline(always)]
    pub fn from_bytes(bytes: &'a mut [u8]) -> Self {
        let len = bytes.len();
        // SAFETY: the bytes stay borrowed.
        unsafe { Self::from_raw(NonNull::from(bytes).cast(), len) }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub fn start(self) -> NonNull<u8> {
        self.start
    }

    #[inline(always)]
    pub fn range(self, offset: usize, len: usize) -> Option<Self> {
        if offset.checked_add(len)? > self.len {
            core::hint::cold_path();
            return None;
        }
        // SAFETY: the new range lies inside this one.
        Some(unsafe { Self::from_raw(self.start.add(offset), len) })
    }

    /// Everything from `offset` on.
    #[inline(always)]
    pub fn skip(self, offset: usize) -> Option<Self> {
        self.range(offset, self.len.checked_sub(offset)?)
    }

    #[inline(always)]
    pub fn word32(self, offset: usize) -> Option<&'a AtomicU32> {
        let word = self.range(offset, 4)?.start.cast::<AtomicU32>();
        word.is_aligned().then_some(())?;
        // SAFETY: the word is in range and aligned.
        Some(unsafe { word.as_ref() })
    }

    #[inline(always)]
    pub fn word64(self, offset: usize) -> Option<&'a AtomicU64> {
        let word = self.range(offset, 8)?.start.cast::<AtomicU64>();
        word.is_aligned().then_some(())?;
        // SAFETY: the word is in range and aligned.
        Some(unsafe { word.as_ref() })
    }

    /// Takes a private copy. The compiler may not go back to the original for any part of it.
    #[inline(always)]
    pub fn read<T: Plain>(self, offset: usize) -> Option<T> {
        let source = self.range(offset, size_of::<T>())?.start;
        let mut copy = MaybeUninit::<T>::uninit();
        let target = copy.as_mut_ptr().cast::<u8>();
        let size = size_of::<T>();
        // SAFETY: both ranges hold a `T`, for which any bytes will do.
        unsafe {
            copy_once::<u64>(source, target, 0..size & !7);
            copy_once::<u32>(source, target, size & !7..size & !3);
            copy_once::<u16>(source, target, size & !3..size & !1);
            copy_once::<u8>(source, target, size & !1..size);
            Some(copy.assume_init())
        }
    }

    #[inline(always)]
    pub fn write<T: Plain>(self, offset: usize, value: &T) -> Option<()> {
        self.write_bytes(offset, value.as_bytes())
    }

    #[inline(always)]
    pub fn write_bytes(self, offset: usize, bytes: &[u8]) -> Option<()> {
        let target = self.range(offset, bytes.len())?.start.as_ptr();
        // SAFETY: the target is in range, and borrowed bytes are not shared ones.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), target, bytes.len()) };
        Some(())
    }

    /// Copies payload out. Use [`Shared::read`] for anything that will be checked.
    #[inline(always)]
    pub fn read_bytes(self, offset: usize, bytes: &mut [u8]) -> Option<()> {
        let source = self.range(offset, bytes.len())?.start.as_ptr();
        // SAFETY: the source is in range, and borrowed bytes are not shared ones.
        unsafe { ptr::copy_nonoverlapping(source, bytes.as_mut_ptr(), bytes.len()) };
        Some(())
    }

    /// Four bytes of payload.
    #[inline(always)]
    pub(crate) fn word_at(self, offset: usize) -> Option<u32> {
        let mut bytes = [0; 4];
        self.read_bytes(offset, &mut bytes)?;
        Some(u32::from_le_bytes(bytes))
    }

    /// Copies all of `source` to `offset`. The two may overlap.
    #[inline(always)]
    pub fn copy_from(self, offset: usize, source: Shared<'_>) -> Option<()> {
        let target = self.range(offset, source.len)?.start.as_ptr();
        // SAFETY: both ranges are valid for `source.len` bytes.
        unsafe { ptr::copy(source.start.as_ptr(), target, source.len) };
        Some(())
    }

    /// Like [`Shared::copy_from`], for a length that is not a constant. Short ones are moved in
    /// line, since a call would cost more than the copy.
    #[inline(always)]
    pub fn copy_payload(self, offset: usize, source: Shared<'_>) -> Option<()> {
        let (target, len) = (self.range(offset, source.len)?.start, source.len);
        // SAFETY: both ranges are valid for `len` bytes, which is at least the size of an end.
        unsafe {
            match len {
                33..=64 => copy_ends::<32>(source.start, target, len),
                16..=32 => copy_ends::<16>(source.start, target, len),
                _ => target.copy_from(source.start, len),
            }
        }
        Some(())
    }

    #[inline(always)]
    pub fn clear(self) {
        // SAFETY: the range is writable.
        unsafe { self.start.write_bytes(0, self.len) };
    }

    /// Asks for the cache line at `offset`, which need not be in range.
    #[inline(always)]
    pub fn prefetch(self, offset: usize) {
        use core::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch accesses nothing.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(self.start.as_ptr().wrapping_add(offset).cast()) };
    }

    /// Like [`Shared::prefetch`], for a line that is about to be written.
    #[inline(always)]
    pub fn prefetch_to_write(self, offset: usize) {
        let place = self.start.as_ptr().wrapping_add(offset);
        // SAFETY: a prefetch accesses nothing, and a CPU that lacks this one ignores it.
        unsafe {
            core::arch::asm!("prefetchw [{}]", in(reg) place.addr(), options(nomem, nostack, preserves_flags))
        };
    }
}

/// Copies `range` a word at a time, and reads each exactly once.
///
/// # Safety
/// Both sides are valid for the range, which is whole words.
#[inline(always)]
unsafe fn copy_once<Word: Copy>(source: NonNull<u8>, target: *mut u8, range: Range<usize>) {
    #[repr(C, packed)]
    struct Unaligned<T>(T);

    for at in range.step_by(size_of::<Word>()) {
        // SAFETY: the caller's promise.
        unsafe {
            let word = source.add(at).cast::<Unaligned<Word>>().read_volatile();
            target.add(at).cast::<Word>().write_unaligned(word.0);
        }
    }
}

/// Copies the first and the last `END` of `len` bytes.
///
/// # Safety
/// Both ranges are valid for `len` bytes, which is at least `END`.
#[inline(always)]
unsafe fn copy_ends<const END: usize>(source: NonNull<u8>, target: NonNull<u8>, len: usize) {
    // SAFETY: the caller's promise. Both ends are read before either is written.
    unsafe {
        let first = source.cast::<[u8; END]>().read();
        let last = source.add(len - END).cast::<[u8; END]>().read();
        target.cast().write(first);
        target.add(len - END).cast().write(last);
    }
}
