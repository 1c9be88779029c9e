//! An AF_XDP socket, which lends the pool's own buffers to one queue of an interface.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{NonNull, null, null_mut};
use std::sync::Arc;

use libc::{SOL_XDP, xdp_desc};
use weft_abi::{Counter, Counters};
use weft_runtime::{Buffer, Frame, Outbox};

use super::ring::{ENTRIES, Ring};
use super::system::{bind, open_socket, option, set_option};
use crate::dpdk::BURST;
use crate::pool::{PAGE, Pool};

/// In an address, the bits above these give an offset within the buffer that the rest name.
const OFFSET_SHIFT: u32 = 48;
/// The most descriptors for one frame.
const PIECES: u32 = 4;
/// The most buffers that one socket holds.
pub const BUFFERS: usize = 2 * ENTRIES as usize + 1;

pub struct Socket {
    fd: OwnedFd,
    received: Ring<xdp_desc>,
    to_fill: Ring<u64>,
    to_send: Ring<xdp_desc>,
    completed: Ring<u64>,
    /// How many entries Linux has for receiving, and for sending.
    lent: u32,
    in_flight: u32,
    /// A jumbo frame that has begun, unless it has outgrown its buffer.
    partial: Option<Result<Frame, ()>>,
    has_fragments: bool,
    /// What Linux's addresses count from.
    origin: NonNull<u8>,
    pool: Arc<Pool>,
}

// SAFETY: `origin` is the pool's memory, which the socket keeps.
unsafe impl Send for Socket {}

impl Socket {
    /// The first socket of an interface registers the pool with Linux, and the rest share that.
    /// With `has_fragments`, a frame may span several descriptors.
    pub fn new(pool: &Arc<Pool>, is_first: bool, has_fragments: bool) -> io::Result<Self> {
        let (fd, memory) = (open_socket(libc::AF_XDP)?, pool.memory());
        if is_first {
            let chunk = Buffer::HEADROOM + Buffer::FRAME;
            let registration = libc::xdp_umem_reg {
                addr: memory.addr().get() as u64,
                len: memory.len() as u64,
                chunk_size: if pool.is_jumbo() { PAGE } else { chunk } as u32,
                // Linux's own headroom is as large as a buffer's.
                headroom: 0,
                flags: libc::XDP_UMEM_UNALIGNED_CHUNK_FLAG,
                tx_metadata_len: 0,
            };
            set_option(&fd, SOL_XDP, libc::XDP_UMEM_REG, &registration)?;
        }
        for ring in [
            libc::XDP_RX_RING,
            libc::XDP_TX_RING,
            libc::XDP_UMEM_FILL_RING,
            libc::XDP_UMEM_COMPLETION_RING,
        ] {
            set_option(&fd, SOL_XDP, ring, &ENTRIES)?;
        }
        // SAFETY: the option is plain numbers, and says how the rings that were just made lie.
        unsafe {
            let layout: libc::xdp_mmap_offsets = option(&fd, SOL_XDP, libc::XDP_MMAP_OFFSETS)?;
            let socket = fd.as_fd();
            Ok(Self {
                received: Ring::map(socket, libc::XDP_PGOFF_RX_RING as u64, &layout.rx)?,
                to_send: Ring::map(socket, libc::XDP_PGOFF_TX_RING as u64, &layout.tx)?,
                to_fill: Ring::map(socket, libc::XDP_UMEM_PGOFF_FILL_RING, &layout.fr)?,
                completed: Ring::map(socket, libc::XDP_UMEM_PGOFF_COMPLETION_RING, &layout.cr)?,
                fd,
                lent: 0,
                in_flight: 0,
                partial: None,
                has_fragments,
                origin: memory.cast(),
                pool: pool.clone(),
            })
        }
    }

    /// Linux lets the driver use the buffers if it can, unless it `must_copy`.
    pub fn bind(
        &self,
        (interface, queue): (u32, u32),
        first: Option<&Self>,
        must_copy: bool,
    ) -> io::Result<()> {
        let only = |is_wanted, flag| if is_wanted { flag } else { 0 };
        let flags = libc::XDP_USE_NEED_WAKEUP
            | only(self.has_fragments, libc::XDP_USE_SG)
            | only(must_copy, libc::XDP_COPY);
        let address = libc::sockaddr_xdp {
            sxdp_family: libc::AF_XDP as u16,
            sxdp_flags: first.map_or(flags, |_| libc::XDP_SHARED_UMEM),
            sxdp_ifindex: interface,
            sxdp_queue_id: queue,
            sxdp_shared_umem_fd: first.map_or(0, |first| first.fd.as_raw_fd() as u32),
        };
        bind(&self.fd, &address)
    }

    pub fn is_zero_copy(&self) -> bool {
        // SAFETY: the option is a plain number.
        let flags = unsafe { option::<u32>(&self.fd, SOL_XDP, libc::XDP_OPTIONS) };
        flags.is_ok_and(|flags| flags & libc::XDP_OPTIONS_ZEROCOPY != 0)
    }

    /// Adds the frames that Linux could not hand over.
    pub fn count_losses(&self, counters: &mut Counters) {
        // SAFETY: the option is plain numbers.
        let all =
            unsafe { option::<libc::xdp_statistics>(&self.fd, SOL_XDP, libc::XDP_STATISTICS) };
        if let Ok(all) = all {
            let unfilled = all.rx_fill_ring_empty_descs.min(all.rx_dropped);
            counters.add(Counter::DropCongested, all.rx_ring_full + unfilled);
            counters.add(Counter::DropTooBig, all.rx_dropped - unfilled);
        }
    }

    /// The buffer's address as Linux knows it, which is always even.
    #[inline(always)]
    fn lend(&self, buffer: Buffer) -> u64 {
        (buffer.into_raw().addr().get() - self.origin.addr().get()) as u64 & !1
    }

    /// # Safety
    /// Linux has given this address back.
    #[inline(always)]
    unsafe fn reclaim(&self, address: u64) -> Buffer {
        let start = address as usize & ((1 << OFFSET_SHIFT) - 1);
        // SAFETY: it came from `lend`, so it is a whole buffer of the pool.
        unsafe { Buffer::from_raw(self.origin.add(start + usize::from(self.pool.is_jumbo()))) }
    }

    /// Gives Linux buffers to receive into.
    #[inline]
    pub fn fill(&mut self, outbox: &mut Outbox) {
        while self.lent < ENTRIES {
            let Some(buffer) = self.pool.take(outbox) else {
                break;
            };
            self.to_fill.push(self.lend(buffer));
            self.lent += 1;
        }
        self.to_fill.submit();
    }

    /// Adds up to `most` frames, and returns how many more were too long for a buffer.
    #[inline]
    pub fn receive(&mut self, frames: &mut Vec<Frame>, most: usize, outbox: &mut Outbox) -> u64 {
        let (count, mut too_long) = (self.received.ready().min(most as u32), 0);
        for _ in 0..count {
            let entry = self.received.pop();
            // SAFETY: the entry was ready.
            let buffer = unsafe { self.reclaim(entry.addr) };
            let start = (entry.addr >> OFFSET_SHIFT) as usize - usize::from(buffer.is_jumbo());
            let frame = Frame::at(buffer, start, entry.len as usize);
            // SAFETY: a prefetch has no effect that a program can see.
            unsafe { std::arch::x86_64::_mm_prefetch::<3>(frame.bytes().as_ptr().cast()) };
            match (entry.options & libc::XDP_PKT_CONTD != 0, &self.partial) {
                (false, None) => frames.push(frame),
                (continues, _) => match (continues, self.join(frame, outbox)) {
                    (true, partial) => self.partial = Some(partial),
                    (false, Ok(whole)) => frames.push(whole),
                    (false, Err(())) => too_long += 1,
                },
            }
        }
        if count > 0 {
            self.received.release();
            self.lent -= count;
        }
        if self.lent + BURST as u32 / 2 <= ENTRIES {
            self.fill(outbox);
        }
        if self.to_fill.needs_wakeup() {
            let (fd, flags) = (self.fd.as_raw_fd(), libc::MSG_DONTWAIT);
            // SAFETY: the call is given no memory.
            unsafe { libc::recvfrom(fd, null_mut(), 0, flags, null_mut(), null_mut()) };
        }
        too_long
    }

    /// Adds a piece to the frame that has begun, if one has.
    fn join(&mut self, piece: Frame, outbox: &mut Outbox) -> Result<Frame, ()> {
        let Some(partial) = self.partial.take() else {
            return Ok(piece);
        };
        let joined = partial.and_then(|mut frame| match frame.append(piece.bytes()) {
            Some(()) => Ok(frame),
            None => {
                self.pool.recycle(outbox, frame.into_buffer());
                Err(())
            }
        });
        self.pool.recycle(outbox, piece.into_buffer());
        joined
    }

    /// Takes over the frames, and returns how many of them there was room for.
    #[inline]
    pub fn transmit(&mut self, frames: &mut Vec<Frame>, outbox: &mut Outbox) -> usize {
        let mut sent = 0;
        for mut frame in frames.drain(..) {
            if self.in_flight + PIECES > ENTRIES {
                self.pool.recycle(outbox, frame.into_buffer());
                continue;
            }
            if !self.has_fragments && frame.start() + frame.bytes().len() >= PAGE {
                frame = move_to_front(frame);
            }
            let (mut length, start) = (frame.bytes().len(), frame.bytes().as_ptr().addr());
            let mut at = start - self.origin.addr().get();
            let buffer = self.lend(frame.into_buffer());
            // A descriptor stays within a page. Only the last names the buffer, by its offset,
            // which is never zero where there are pieces: a jumbo buffer leaves out its first byte.
            while self.has_fragments && at % PAGE + length > PAGE {
                let piece = PAGE - at % PAGE;
                self.describe(at as u64, piece, libc::XDP_PKT_CONTD);
                (at, length) = (at + piece, length - piece);
            }
            self.describe(buffer | (at as u64 - buffer) << OFFSET_SHIFT, length, 0);
            sent += 1;
        }
        self.to_send.submit();
        self.push_out(outbox);
        sent
    }

    #[inline(always)]
    fn describe(&mut self, addr: u64, length: usize, options: u32) {
        let len = length as u32;
        self.to_send.push(xdp_desc { addr, len, options });
        self.in_flight += 1;
    }

    /// Has Linux send what waits, and takes back the buffers that it has finished with.
    #[inline]
    pub fn push_out(&mut self, outbox: &mut Outbox) {
        if self.in_flight == 0 {
            return;
        }
        // Where Linux copies, each call sends only so many.
        let mut untaken = self.to_send.untaken();
        while untaken > 0 && self.to_send.needs_wakeup() {
            let (fd, flags) = (self.fd.as_raw_fd(), libc::MSG_DONTWAIT);
            // SAFETY: the call is given no memory.
            unsafe { libc::sendto(fd, null(), 0, flags, null(), 0) };
            if std::mem::replace(&mut untaken, self.to_send.untaken()) == untaken {
                break;
            }
        }
        let count = self.completed.ready();
        for _ in 0..count {
            let address = self.completed.pop();
            if !self.has_fragments || address >> OFFSET_SHIFT != 0 {
                // SAFETY: the entry was ready, and was the last of its frame.
                self.pool.recycle(outbox, unsafe { self.reclaim(address) });
            }
        }
        self.completed.release();
        self.in_flight -= count;
    }

    /// True if there is work to come that will wake nobody.
    pub fn needs_polling(&self) -> bool {
        self.to_send.untaken() > 0 || self.lent == 0
    }
}

/// For a short frame that a function has left deep in a jumbo buffer. Without copying, Linux may
/// refuse a descriptor that crosses a page, and then never gives its buffer back.
#[cold]
fn move_to_front(frame: Frame) -> Frame {
    let (start, length) = (frame.start(), frame.bytes().len());
    let mut moved = Frame::at(frame.into_buffer(), 0, start + length);
    moved.bytes_mut().copy_within(start.., 0);
    moved.truncate(length);
    moved
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
