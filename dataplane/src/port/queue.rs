//! One worker's queue of a port, whichever its driver.

use std::ops::RangeInclusive;
use std::os::fd::BorrowedFd;

use weft_abi::{Counter, Counters};
use weft_runtime::{Frame, Outbox};

use super::xdp;
use crate::dpdk::{self, BURST};

pub enum Rings {
    Dpdk(dpdk::Queue),
    Xdp(xdp::Queue),
}

impl Rings {
    pub fn has_offloads(&self) -> bool {
        match self {
            Self::Dpdk(queue) => queue.has_offloads(),
            Self::Xdp(queue) => queue.has_offloads(),
        }
    }
}

pub struct Queue {
    rings: Rings,
    waiting: Vec<Frame>,
    waiting_bytes: u64,
    pub counters: Counters,
}

#[inline(always)]
fn bytes(frames: &[Frame]) -> u64 {
    frames.iter().map(|frame| frame.bytes().len() as u64).sum()
}

impl Queue {
    pub fn new(rings: Rings) -> Self {
        Self {
            rings,
            waiting: Vec::with_capacity(BURST),
            waiting_bytes: 0,
            counters: Counters::default(),
        }
    }

    /// Adds up to [`BURST`] frames to `frames`, which is empty.
    #[inline]
    pub fn receive(&mut self, frames: &mut Vec<Frame>, outbox: &mut Outbox) {
        match &mut self.rings {
            Rings::Dpdk(queue) => queue.receive(frames, &mut self.counters),
            Rings::Xdp(queue) => queue.receive(frames, outbox, &mut self.counters),
        }
        self.counters.add(Counter::Received, frames.len() as u64);
        self.counters.add(Counter::ReceivedBytes, bytes(frames));
    }

    /// The frame is as the port is to carry it. It is shown where it now waits.
    #[inline(always)]
    pub fn send(&mut self, frame: Frame, outbox: &mut Outbox) -> &[Frame] {
        if self.waiting.len() == BURST {
            self.flush(outbox);
        }
        self.waiting_bytes += frame.bytes().len() as u64;
        self.waiting.push(frame);
        &self.waiting[self.waiting.len() - 1..]
    }

    /// Takes a burst at one go and shows it, if each frame has one of these `sizes`.
    #[inline]
    pub fn send_all(
        &mut self,
        frames: &mut Vec<Frame>,
        sizes: RangeInclusive<usize>,
        outbox: &mut Outbox,
    ) -> Option<&[Frame]> {
        let lengths = frames.iter().map(|frame| frame.bytes().len());
        // A length outside the range makes one of the differences negative.
        let (total, signs) = lengths.fold((0, 0), |(total, signs), length| {
            let margins = length.wrapping_sub(*sizes.start()) | sizes.end().wrapping_sub(length);
            (total + length, signs | margins)
        });
        if frames.len() > BURST || signs.cast_signed() < 0 {
            return None;
        }
        if self.waiting.len() + frames.len() > BURST {
            self.flush(outbox);
        }
        let first = self.waiting.len();
        self.waiting.append(frames);
        self.waiting_bytes += total as u64;
        Some(&self.waiting[first..])
    }

    #[inline]
    pub fn flush(&mut self, outbox: &mut Outbox) {
        let count = self.waiting.len();
        if count == 0 {
            return;
        }
        let offered = std::mem::take(&mut self.waiting_bytes);
        let sent = match &mut self.rings {
            Rings::Dpdk(queue) => queue.transmit(&mut self.waiting),
            Rings::Xdp(queue) => queue.transmit(&mut self.waiting, outbox),
        };
        self.counters.add(Counter::Sent, sent as u64);
        if sent == count {
            return self.counters.add(Counter::SentBytes, offered);
        }
        // Which frames were dropped is not known, so they are taken to be of the mean size.
        (self.counters).add(Counter::SentBytes, offered * sent as u64 / count as u64);
        (self.counters).add(Counter::DropCongested, (count - sent) as u64);
    }

    /// What becomes readable when a frame arrives.
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        match &self.rings {
            Rings::Dpdk(_) => Vec::new(),
            Rings::Xdp(queue) => queue.descriptors().collect(),
        }
    }

    /// True if work may come that wakes nobody.
    pub fn needs_polling(&self) -> bool {
        match &self.rings {
            Rings::Dpdk(_) => true,
            Rings::Xdp(queue) => queue.needs_polling(),
        }
    }

    /// With what the device dropped before Weft saw it.
    pub fn all_counters(&self) -> Counters {
        let mut counters = self.counters;
        if let Rings::Xdp(queue) = &self.rings {
            queue.count_losses(&mut counters);
        }
        counters
    }
}
