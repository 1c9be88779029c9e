//! One receive and one transmit queue of a DPDK port, which one worker owns.
#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};
use std::ptr::NonNull;
use std::sync::Arc;

use weft_abi::{Counter, Counters};
use weft_runtime::Frame;

use super::device::{Abilities, Started};
use super::{BURST, Mempool};
use crate::port::train::{self, Train};

// `burst.c` has its own copy of these.
const _: () = assert!(
    size_of::<Frame>() == 16
        && std::mem::offset_of!(Frame, flags) == 14
        && Frame::IPV4 == 1
        && Frame::FROM_KERNEL == 32
        && Frame::VERIFIED == 64
        && Frame::DELEGATED == 128
);

#[repr(C)]
struct Raw {
    pool: NonNull<c_void>,
    port: u16,
    index: u16,
    is_jumbo: bool,
    flags: u8,
    verifies: bool,
}

unsafe extern "C" {
    fn weft_dpdk_receive(queue: &Raw, frames: *mut Frame, unusable: &mut c_uint) -> c_uint;
    fn weft_dpdk_transmit(queue: &Raw, frames: *const Frame, count: c_uint) -> c_uint;
    fn weft_dpdk_transmit_trains(_: &Raw, _: *const Frame, _: *const Train, _: c_uint) -> c_uint;
}

pub struct Queue {
    raw: Raw,
    abilities: Abilities,
    _port: Arc<Started>,
}

// SAFETY: the pool takes many threads, and the queue has one owner.
unsafe impl Send for Queue {}

impl Queue {
    /// Each frame that it receives has `flags`.
    pub(super) fn new(
        port: &Arc<Started>,
        index: u16,
        pool: Mempool,
        abilities: Abilities,
        flags: u8,
    ) -> Self {
        let raw = Raw {
            pool: pool.raw,
            port: port.0,
            index,
            is_jumbo: pool.is_jumbo,
            flags,
            verifies: abilities.verifies,
        };
        Self {
            raw,
            abilities,
            _port: port.clone(),
        }
    }

    pub fn has_offloads(&self) -> bool {
        self.abilities.finishes
    }

    /// Adds up to [`BURST`] frames to `frames`.
    #[inline]
    pub fn receive(&mut self, frames: &mut Vec<Frame>, counters: &mut Counters) {
        let mut unusable = 0;
        frames.reserve(BURST);
        // SAFETY: this worker owns the queue, and there is room for a burst. Each frame that the
        // shim fills lies within a whole buffer that is now ours.
        unsafe {
            let end = frames.as_mut_ptr().add(frames.len());
            let count = weft_dpdk_receive(&self.raw, end, &mut unusable);
            frames.set_len(frames.len() + count as usize);
        }
        counters.add(Counter::DropTooBig, unusable.into());
    }

    /// Takes over up to [`BURST`] frames, and returns how many of them were sent.
    #[inline]
    pub fn transmit(&mut self, frames: &mut Vec<Frame>) -> usize {
        let sent = if self.abilities.finishes {
            let mut trains = [Train::default(); BURST];
            let trains = train::form(frames, self.abilities.cars.into(), &mut trains);
            let count = trains.len() as c_uint;
            // SAFETY: this worker owns the queue, and gives up the frames, which the trains cover.
            unsafe { weft_dpdk_transmit_trains(&self.raw, frames.as_ptr(), trains.as_ptr(), count) }
        } else {
            // SAFETY: this worker owns the queue, and gives the frames up.
            unsafe { weft_dpdk_transmit(&self.raw, frames.as_ptr(), frames.len() as c_uint) }
        };
        frames.clear();
        sent as usize
    }
}
