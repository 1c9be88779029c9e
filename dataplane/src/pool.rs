//! Where packet buffers come from: DPDK's pool if DPDK has a port, and otherwise plain memory.
#![allow(unsafe_code)]

use std::io;
use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_queue::ArrayQueue;
use memmap2::{MmapOptions, MmapRaw};
use weft_runtime::{Buffer, Outbox};

use crate::dpdk::{BURST, Mempool};

pub const PAGE: usize = 4096;
/// A port with a larger MTU than this makes every buffer a jumbo one.
pub const SMALL_MTU: u16 = 1960;
const LINE: usize = 64;

/// Every worker keeps the pool alive, and so the buffers that it holds.
pub enum Pool {
    Dpdk(Mempool),
    Plain(Box<Plain>),
}

/// A buffer is not touched until every one before it has been in use at once.
pub struct Plain {
    free: ArrayQueue<Buffer>,
    /// How many buffers have ever been taken.
    used: AtomicUsize,
    stride: usize,
    /// Each buffer starts one cache line further into its stride, up to this many, so that their
    /// headers spread over the cache's sets.
    colours: usize,
    is_jumbo: bool,
    memory: MmapRaw,
}

impl Plain {
    fn take(&self) -> Option<Buffer> {
        self.free.pop().or_else(|| {
            let next = |used| (used < self.free.capacity()).then_some(used + 1);
            let number = self.used.fetch_update(Relaxed, Relaxed, next).ok()?;
            let at = number * self.stride + number % self.colours * LINE;
            // SAFETY: each stretch is handed out once, and the pool keeps the memory.
            Some(unsafe {
                let start = self
                    .memory
                    .as_mut_ptr()
                    .add(at + usize::from(self.is_jumbo));
                Buffer::from_raw(NonNull::new_unchecked(start))
            })
        })
    }
}

impl Pool {
    /// With `is_for_devices`, what a device writes at one time lies within a page.
    pub fn plain(buffers: usize, is_jumbo: bool, is_for_devices: bool) -> io::Result<Self> {
        let size = Buffer::size_of(is_jumbo);
        let (stride, colours) = match (is_for_devices, is_jumbo) {
            // An odd number of lines spreads them too.
            (false, _) => (size.next_multiple_of(LINE) | LINE, 1),
            (true, false) => (PAGE, (PAGE - size) / LINE),
            (true, true) => (size.next_multiple_of(PAGE), 1),
        };
        let mut options = MmapOptions::new();
        let length = (buffers * stride).next_multiple_of(PAGE);
        Ok(Self::Plain(Box::new(Plain {
            free: ArrayQueue::new(buffers),
            used: AtomicUsize::new(0),
            stride,
            colours,
            is_jumbo,
            memory: options.len(length).no_reserve_swap().map_anon()?.into(),
        })))
    }

    #[inline(always)]
    pub fn is_jumbo(&self) -> bool {
        match self {
            Self::Dpdk(pool) => pool.is_jumbo,
            Self::Plain(pool) => pool.is_jumbo,
        }
    }

    /// The whole pages that hold the buffers.
    pub fn memory(&self) -> NonNull<[u8]> {
        match self {
            Self::Dpdk(pool) => pool.memory(),
            Self::Plain(pool) => {
                let start = NonNull::new(pool.memory.as_mut_ptr()).unwrap_or(NonNull::dangling());
                NonNull::slice_from_raw_parts(start, pool.memory.len())
            }
        }
    }

    /// Tops up a worker's spare buffers, so that they last for a burst.
    #[inline]
    pub fn refill(&self, outbox: &mut Outbox) {
        for _ in 0..Outbox::SENT.saturating_sub(outbox.spare()).div_ceil(BURST) {
            // There is room, since the outbox was nearly empty.
            let keep = |buffer| _ = outbox.give(buffer);
            match self {
                Self::Dpdk(pool) => pool.take(keep),
                Self::Plain(pool) => std::iter::from_fn(|| pool.take())
                    .take(BURST)
                    .for_each(keep),
            }
        }
    }

    #[inline(always)]
    pub fn take(&self, outbox: &mut Outbox) -> Option<Buffer> {
        if outbox.spare() == 0 {
            self.refill(outbox);
        }
        outbox.take()
    }

    #[inline(always)]
    pub fn recycle(&self, outbox: &mut Outbox, buffer: Buffer) {
        if let Err(buffer) = outbox.give(buffer) {
            self.take_burst(outbox);
            let _ = outbox.give(buffer);
        }
    }

    /// Takes back all of an outbox's spare buffers.
    pub fn take_back(&self, outbox: &mut Outbox) {
        while outbox.spare() > 0 {
            self.take_burst(outbox);
        }
    }

    #[inline(never)]
    fn take_burst(&self, outbox: &mut Outbox) {
        let buffers = std::iter::from_fn(|| outbox.take()).take(BURST);
        match self {
            Self::Dpdk(pool) => pool.give(buffers),
            Self::Plain(pool) => buffers.for_each(|buffer| _ = pool.free.push(buffer)),
        }
    }
}
