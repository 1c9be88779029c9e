//! The arena, and the buffers that are cut from it.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use range_alloc::RangeAllocator;
use weft_abi::MAX_LANES;
use weft_abi::queue::{ALIGN, LANE_PAGE};
use weft_runtime::Shared;

use crate::transport::{Pages, Transport};
use crate::{Error, Result, virtqueue};

/// What a device, its queues and its buffers share.
pub struct Arena {
    pub transport: Box<dyn Transport>,
    pub pages: Pages,
    free: Mutex<RangeAllocator<usize>>,
}

impl Arena {
    pub fn new(transport: Box<dyn Transport>, pages: Pages) -> Arc<Self> {
        let free =
            RangeAllocator::new(MAX_LANES * LANE_PAGE..pages.bytes().len() - virtqueue::SIZE);
        Arc::new(Self {
            transport,
            pages,
            free: Mutex::new(free),
        })
    }

    #[inline(always)]
    pub fn bytes(&self) -> Shared<'_> {
        self.pages.bytes().skip(virtqueue::SIZE).unwrap_or_default()
    }

    /// Zeroed bytes. `purpose` completes "there is no room for".
    pub fn allocate(self: &Arc<Self>, length: usize, purpose: &str) -> Result<Buffer> {
        let size = length.clamp(1, 1 << 40).next_multiple_of(ALIGN);
        let range = self
            .free
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .allocate_range(size)
            .map_err(|_| {
                let total = self.bytes().len() >> 20;
                Error::Invalid(format!(
                    "the arena of {total} MiB has no room for {purpose}, which takes {length} \
                     bytes: ask for a larger one"
                ))
            })?;
        let buffer = Buffer {
            arena: self.clone(),
            range,
            length,
            is_owned: true,
        };
        buffer.bytes().clear();
        Ok(buffer)
    }

    /// Bytes that another process allocated, and will free.
    pub fn borrow(self: &Arc<Self>, offset: usize, length: usize) -> Option<Buffer> {
        self.bytes().range(offset, length).map(|_| Buffer {
            arena: self.clone(),
            range: offset..offset + length,
            length,
            is_owned: false,
        })
    }
}

/// Bytes of the arena, which handlers reach by their offset. Dropping it frees them.
pub struct Buffer {
    pub(crate) arena: Arc<Arena>,
    range: Range<usize>,
    length: usize,
    is_owned: bool,
}

impl Buffer {
    pub fn offset(&self) -> u32 {
        self.range.start as u32
    }

    pub fn bytes(&self) -> Shared<'_> {
        self.arena
            .bytes()
            .range(self.range.start, self.length)
            .unwrap_or_default()
    }

    /// The whole arena that the buffer was cut from.
    #[inline]
    pub fn arena(&self) -> Shared<'_> {
        self.arena.bytes()
    }

    /// # Safety
    /// The result is not used once the buffer is dropped.
    pub(crate) unsafe fn unbounded(&self) -> Shared<'static> {
        // SAFETY: the caller's promise.
        unsafe { Shared::from_raw(self.bytes().start(), self.bytes().len()) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if !self.is_owned {
            return;
        }
        self.arena
            .free
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .free_range(self.range.clone());
    }
}
