//! Memory that someone else may write at any moment.
#![allow(unsafe_code)]

use core::marker::PhantomData;
use core::mem::MaybeUninit;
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
        #[repr(C, packed)]
        struct Unaligned<T>(T);

        let source = self.range(offset, size_of::<T>())?.start;
        let mut copy = MaybeUninit::<T>::uninit();
        let target = copy.as_mut_ptr().cast::<u8>();
        let whole_words = size_of::<T>() & !7;
        // SAFETY: both ranges hold a `T`, for which any bytes will do.
        unsafe {
            for at in (0..whole_words).step_by(8) {
                let word = source.add(at).cast::<Unaligned<u64>>().read_volatile();
                target.add(at).cast::<u64>().write_unaligned(word.0);
            }
            for at in whole_words..size_of::<T>() {
                target.add(at).write(source.add(at).read_volatile());
            }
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
}
