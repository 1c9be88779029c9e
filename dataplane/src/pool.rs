//! Where packet buffers come from: DPDK's pool if there is a port, and otherwise plain memory.
#![allow(unsafe_code)]

use std::io;
use std::ptr::NonNull;

use crossbeam_queue::ArrayQueue;
use memmap2::MmapMut;
use weft_runtime::{Buffer, Outbox};

use crate::dpdk::{BURST, Mempool};

/// An odd number of cache lines, so that the buffers' headers spread over the cache's sets.
const STRIDE: usize = Buffer::SIZE.next_multiple_of(64) | 64;

/// Every worker keeps the pool alive, and so the buffers that it holds.
pub enum Pool {
    Dpdk(Mempool),
    Plain {
        free: Box<ArrayQueue<Buffer>>,
        _memory: MmapMut,
    },
}

impl Pool {
    pub fn plain(buffers: usize) -> io::Result<Self> {
        let (mut memory, free) = (
            MmapMut::map_anon(buffers * STRIDE)?,
            Box::new(ArrayQueue::new(buffers)),
        );
        for room in memory.chunks_exact_mut(STRIDE) {
            // SAFETY: each stretch is handed out once, and the pool keeps the memory.
            let _ = free.push(unsafe { Buffer::from_raw(NonNull::from(room).cast()) });
        }
        Ok(Self::Plain {
            free,
            _memory: memory,
        })
    }

    /// Tops up a worker's spare buffers, so that they last for a burst.
    #[inline]
    pub fn refill(&self, outbox: &mut Outbox) {
        for _ in 0..Outbox::SENT.saturating_sub(outbox.spare()).div_ceil(BURST) {
            let keep = |buffer| self.recycle(outbox, buffer);
            match self {
                Self::Dpdk(pool) => pool.take(keep),
                Self::Plain { free, .. } => {
                    std::iter::from_fn(|| free.pop()).take(BURST).for_each(keep)
                }
            }
        }
    }

    #[inline(always)]
    pub fn recycle(&self, outbox: &mut Outbox, buffer: Buffer) {
        match (outbox.give(buffer), self) {
            (Ok(()), _) => {}
            (Err(buffer), Self::Dpdk(pool)) => pool.give(buffer),
            (Err(buffer), Self::Plain { free, .. }) => _ = free.push(buffer),
        }
    }
}
