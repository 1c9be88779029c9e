//! The two split virtqueues and their buffers, which fill the first 2 MiB of the driver's memory.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use weft_abi::control::{CONTROL_RING, EVENT_RING, Header, MAX_REPLY, MAX_REQUEST};
use weft_abi::{Plain, layout};
use weft_runtime::Shared;

use crate::Result;
use crate::transport::Channel;

/// One hugepage, so that all of it is physically contiguous.
pub const SIZE: usize = 2 << 20;
/// The size of each ring. The GPIO device of QEMU 9 and later allows no more.
pub const ENTRIES: u16 = 64;
const PAGE: usize = 4096;
const EVENTS_AT: usize = 6 * PAGE;
const EVENTS: u16 = 16;
const EVENT_SIZE: usize = 256;
const REPLY_AT: usize = 8 * PAGE;
const REQUEST_AT: usize = REPLY_AT + MAX_REPLY;
const _: () = assert!(REQUEST_AT + MAX_REQUEST <= SIZE);

const HAS_NEXT: u16 = 1;
const DEVICE_WRITES: u16 = 2;

layout! {
    struct Descriptor {
        address: u64,
        length: u32,
        flags: u16,
        next: u16,
    }
}

/// The offsets of a ring's descriptors, available ring and used ring.
pub fn parts(ring: usize) -> [usize; 3] {
    [0, 1, 2].map(|part| (3 * ring + part) * PAGE)
}

pub struct Virtqueues {
    /// The guest-physical address of the memory.
    base: u64,
    offered: [u16; 2],
    taken: [u16; 2],
}

impl Virtqueues {
    /// `memory` is zeroed. Every event buffer is offered from the start.
    pub fn new(memory: Shared<'_>, base: u64) -> Self {
        let mut rings = Self {
            base,
            offered: [0; 2],
            taken: [0; 2],
        };
        for index in 0..EVENTS {
            rings.describe(
                memory,
                EVENT_RING,
                index,
                EVENTS_AT + usize::from(index) * EVENT_SIZE,
                EVENT_SIZE,
                DEVICE_WRITES,
            );
            rings.offer(memory, EVENT_RING, index);
        }
        rings
    }

    fn describe(
        &self,
        memory: Shared<'_>,
        ring: usize,
        index: u16,
        at: usize,
        length: usize,
        flags: u16,
    ) {
        let descriptor = Descriptor {
            address: self.base + at as u64,
            length: length as u32,
            flags,
            next: index + 1,
        };
        memory.write(
            parts(ring)[0] + usize::from(index) * size_of::<Descriptor>(),
            &descriptor,
        );
    }

    /// A ring's flags and its index share one word, which is written and read whole.
    fn offer(&mut self, memory: Shared<'_>, ring: usize, head: u16) {
        let available = parts(ring)[1];
        memory.write(
            available + 4 + 2 * usize::from(self.offered[ring] % ENTRIES),
            &head,
        );
        self.offered[ring] = self.offered[ring].wrapping_add(1);
        memory
            .word32(available)
            .into_iter()
            .for_each(|word| word.store(u32::from(self.offered[ring]) << 16, SeqCst));
        fence(SeqCst);
    }

    /// The head of the next chain that the device has handed back.
    fn take(&mut self, memory: Shared<'_>, ring: usize) -> Option<u16> {
        let used = parts(ring)[2];
        ((memory.word32(used)?.load(SeqCst) >> 16) as u16 != self.taken[ring]).then_some(())?;
        let head: u32 = memory.read(used + 4 + 8 * usize::from(self.taken[ring] % ENTRIES))?;
        self.taken[ring] = self.taken[ring].wrapping_add(1);
        Some(head as u16)
    }
}

impl Channel for Virtqueues {
    fn is_busy(&self) -> bool {
        self.offered[CONTROL_RING] != self.taken[CONTROL_RING]
    }

    fn post(&mut self, memory: Shared<'_>, request: &[u8]) -> Result<()> {
        memory.write_bytes(REQUEST_AT, request);
        self.describe(memory, CONTROL_RING, 0, REQUEST_AT, request.len(), HAS_NEXT);
        self.describe(memory, CONTROL_RING, 1, REPLY_AT, MAX_REPLY, DEVICE_WRITES);
        self.offer(memory, CONTROL_RING, 0);
        Ok(())
    }

    fn reply(&mut self, memory: Shared<'_>) -> Option<Result<(u16, Vec<u8>)>> {
        self.take(memory, CONTROL_RING)?;
        let header: Header = memory.read(REPLY_AT)?;
        let mut body = vec![0; (header.length as usize).min(MAX_REPLY - size_of::<Header>())];
        memory.read_bytes(REPLY_AT + size_of::<Header>(), &mut body)?;
        Some(Ok((header.code, body)))
    }

    /// The notice's buffer is offered again.
    fn notice(&mut self, memory: Shared<'_>) -> Option<u16> {
        let head = self.take(memory, EVENT_RING)? % EVENTS;
        let header = memory
            .read(EVENTS_AT + usize::from(head) * EVENT_SIZE)
            .unwrap_or(Header::zeroed());
        self.offer(memory, EVENT_RING, head);
        Some(header.code)
    }
}
