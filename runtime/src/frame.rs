//! Packet buffers, and the frames in them. They are host memory, which no guest can write.
#![allow(unsafe_code)]

use core::mem::MaybeUninit;
use core::ptr::NonNull;

use weft_abi::function;
use weft_abi::handler::MAX_DATA;

use crate::{Packet, Shared};

/// The sole owner of one packet buffer. Dropping it leaks the buffer; give it back to its pool.
///
/// A buffer has one of two sizes. A jumbo one leaves out its first byte, so that its odd address
/// tells its size and a frame still fits two registers.
#[repr(transparent)]
#[derive(Debug)]
pub struct Buffer(NonNull<u8>);

// SAFETY: a buffer has one owner.
unsafe impl Send for Buffer {}

impl Buffer {
    /// The room in front of a new frame, for headers that are added later.
    pub const HEADROOM: usize = 256;
    /// The most bytes in a frame, unless the buffer is a jumbo one.
    pub const FRAME: usize = 2048;
    pub const SIZE: usize = Self::HEADROOM + Self::FRAME + Packet::SLACK;
    pub const JUMBO_SIZE: usize = Self::HEADROOM + MAX_DATA + Packet::SLACK;

    /// # Safety
    /// `start` is even, and points to [`Buffer::SIZE`] initialised bytes that nothing else uses,
    /// and that outlive the buffer; or it is one byte into [`Buffer::JUMBO_SIZE`] such bytes.
    #[inline(always)]
    pub unsafe fn from_raw(start: NonNull<u8>) -> Self {
        Self(start)
    }

    #[inline(always)]
    pub fn into_raw(self) -> NonNull<u8> {
        self.0
    }

    #[inline(always)]
    pub fn is_jumbo(&self) -> bool {
        self.0.addr().get() & 1 != 0
    }

    #[inline(always)]
    fn size(&self) -> usize {
        match self.is_jumbo() {
            true => Self::JUMBO_SIZE - 1,
            false => Self::SIZE,
        }
    }

    /// Where a new frame starts, which is on a cache line.
    #[inline(always)]
    fn centre(&self) -> usize {
        Self::HEADROOM - usize::from(self.is_jumbo())
    }

    /// The most bytes in a frame.
    #[inline(always)]
    pub fn room(&self) -> usize {
        self.size() - self.centre() - Packet::SLACK
    }
}

/// An Ethernet frame, with what is known about its headers.
#[repr(C)]
#[derive(Debug)]
pub struct Frame {
    buffer: Buffer,
    start: u16,
    len: u16,
    /// The offset of the transport header.
    pub transport_at: u8,
    pub protocol: u8,
    pub flags: u8,
    /// With [`Frame::NO_CHECKSUM`], the checksum's offset within the transport header.
    pub checksum_at: u8,
}

impl Frame {
    pub const IPV4: u8 = 1;
    pub const IPV6: u8 = 2;
    /// A fragment, or a packet with IPv6 extension headers. No handler sees it.
    pub const OPAQUE: u8 = 4;
    /// Built on this host. Its IPv4 header checksum is left until something needs it.
    pub const LOCAL: u8 = 8;
    /// Built on this host. Its transport checksum is left until something needs it.
    pub const NO_CHECKSUM: u8 = 16;
    /// From a port on which Linux leaves the transport checksums of its own packets unfinished.
    pub const FROM_KERNEL: u8 = 32;
    /// The port has found its TCP or UDP checksum right.
    pub const VERIFIED: u8 = 64;
    /// On its way out, by a device that finishes the checksum at [`Frame::checksum_at`].
    pub const DELEGATED: u8 = 128;

    /// A frame over whatever the buffer last held: the caller overwrites all `len` bytes.
    #[inline(always)]
    pub fn new(buffer: Buffer, len: usize) -> Self {
        let start = buffer.centre();
        Self::at(buffer, start, len)
    }

    /// The longest frame that the buffer holds, to be filled and then cut.
    #[inline(always)]
    pub fn whole(buffer: Buffer) -> Self {
        let room = buffer.room();
        Self::new(buffer, room)
    }

    /// A frame at offset `start`, cut to fit the buffer.
    #[inline(always)]
    pub fn at(buffer: Buffer, start: usize, len: usize) -> Self {
        let start = start.min(buffer.size());
        let (start, len) = (start as u16, len.min(buffer.size() - start) as u16);
        Self {
            buffer,
            start,
            len,
            transport_at: 0,
            protocol: 0,
            flags: 0,
            checksum_at: 0,
        }
    }

    /// A copy of this frame in `buffer`.
    pub fn copy_to(&self, buffer: Buffer) -> Self {
        let Self {
            buffer, start, len, ..
        } = Self::at(buffer, self.start(), self.len.into());
        let mut copy = Self {
            buffer,
            start,
            len,
            ..*self
        };
        copy.bytes_mut()
            .copy_from_slice(&self.bytes()[..len.into()]);
        copy
    }

    #[inline(always)]
    pub fn is(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// The frame's offset within its buffer.
    #[inline(always)]
    pub fn start(&self) -> usize {
        self.start.into()
    }

    #[inline(always)]
    pub fn truncate(&mut self, len: usize) {
        self.len = len.min(self.len.into()) as u16;
    }

    #[inline(always)]
    pub fn into_buffer(self) -> Buffer {
        self.buffer
    }

    #[inline(always)]
    fn raw(&self) -> NonNull<[u8]> {
        // SAFETY: `start + len` is within the buffer.
        let start = unsafe { self.buffer.0.add(self.start.into()) };
        NonNull::slice_from_raw_parts(start, self.len.into())
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the frame owns its buffer.
        unsafe { self.raw().as_ref() }
    }

    #[inline(always)]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the frame owns its buffer.
        unsafe { self.raw().as_mut() }
    }

    /// The frame as a function may write and resize it.
    ///
    /// # Safety
    /// The frame is not used or dropped until the last use of the packet.
    #[inline(always)]
    pub unsafe fn lend<'p>(&mut self) -> Packet<'p> {
        // A frame that has lost a tag or a tunnel's headers can stay where it is.
        let size = self.buffer.size();
        if !(function::HEADROOM..=Buffer::HEADROOM + 128).contains(&self.start())
            || self.start() + usize::from(self.len) + Packet::SLACK > size
        {
            self.recentre();
        }
        // SAFETY: the caller's promise.
        let buffer = unsafe { Shared::from_raw(self.buffer.0, size) };
        Packet::new(buffer, self.start.into(), self.len.into()).unwrap_or_default()
    }

    /// Follows what a function did to the packet that was lent, and forgets the headers.
    #[inline(always)]
    pub fn take_back(&mut self, packet: &Packet<'_>) {
        let start = self.start().saturating_add_signed(packet.moved());
        self.start = start.min(self.buffer.size()) as u16;
        self.len = packet.bytes().len().min(self.buffer.size() - self.start()) as u16;
        (self.transport_at, self.protocol, self.checksum_at) = (0, 0, 0);
        self.flags &= Self::FROM_KERNEL;
    }

    /// Moves the frame to where a new one starts, cutting it to [`Buffer::room`].
    #[cold]
    fn recentre(&mut self) {
        self.truncate(self.buffer.room());
        // SAFETY: both ranges are within the buffer.
        unsafe {
            self.buffer
                .0
                .add(self.buffer.centre())
                .copy_from(self.raw().cast(), self.len.into())
        };
        self.start = self.buffer.centre() as u16;
    }

    /// Adds `len` bytes in front, which the caller overwrites.
    #[inline(always)]
    pub fn prepend(&mut self, len: u8) {
        if self.start <= len.into() {
            self.recentre();
        }
        // Every centre is at least `u8::MAX`.
        self.start -= u16::from(len);
        self.len += u16::from(len);
    }

    /// Takes `len` bytes off the front.
    #[inline(always)]
    pub fn advance(&mut self, len: usize) {
        let len = len.min(self.len.into()) as u16;
        self.start += len;
        self.len -= len;
    }

    /// Adds bytes at the end, if they fit.
    pub fn append(&mut self, bytes: &[u8]) -> Option<()> {
        let old = usize::from(self.len);
        (self.start() + old + bytes.len() + Packet::SLACK <= self.buffer.size()).then_some(())?;
        self.len += bytes.len() as u16;
        self.bytes_mut()[old..].copy_from_slice(bytes);
        Some(())
    }

    /// Adds zeros to make `len` bytes, so that no device pads with what the buffer last held.
    #[inline(always)]
    pub fn pad(&mut self, len: usize) {
        let old = usize::from(self.len);
        if old < len {
            self.len = len.min(self.buffer.size() - self.start()) as u16;
            self.bytes_mut()
                .iter_mut()
                .skip(old)
                .for_each(|byte| *byte = 0);
        }
    }

    /// The frame as a handler may write it.
    #[inline(always)]
    pub fn share(&mut self) -> Shared<'_> {
        // SAFETY: the frame stays borrowed.
        unsafe { Shared::from_raw(self.raw().cast(), self.len.into()) }
    }
}

/// A worker's empty buffers, and the frames that handlers have built in them.
#[repr(C)]
pub struct Outbox {
    spare_len: usize,
    sent_len: usize,
    spare: [MaybeUninit<Buffer>; Self::SPARE],
    sent: [MaybeUninit<Frame>; Self::SENT],
}

impl Default for Outbox {
    fn default() -> Self {
        Self {
            spare_len: 0,
            sent_len: 0,
            spare: [const { MaybeUninit::uninit() }; Self::SPARE],
            sent: [const { MaybeUninit::uninit() }; Self::SENT],
        }
    }
}

impl Outbox {
    /// The most empty buffers held.
    pub const SPARE: usize = 1024;
    /// The most frames that one burst sends.
    pub const SENT: usize = 128;

    #[inline(always)]
    pub fn spare(&self) -> usize {
        self.spare_len
    }

    /// How many more frames can be built and sent.
    #[inline(always)]
    pub fn room(&self) -> usize {
        self.spare_len.min(Self::SENT - self.sent_len)
    }

    /// True if the next buffer is a jumbo one. A worker's buffers are all alike.
    #[inline(always)]
    pub fn is_jumbo(&self) -> bool {
        let last = self.spare.get(self.spare_len.wrapping_sub(1));
        // SAFETY: the elements below the length are initialised.
        last.is_some_and(|buffer| unsafe { buffer.assume_init_ref() }.is_jumbo())
    }

    /// Takes the buffer that was given last, which is the likeliest to be in the cache.
    #[inline(always)]
    pub fn take(&mut self) -> Option<Buffer> {
        self.spare_len = self.spare_len.checked_sub(1)?;
        // SAFETY: the elements below the old length are initialised, and this one is read once.
        Some(unsafe { self.spare.get_unchecked(self.spare_len).assume_init_read() })
    }

    /// Hands the buffer back if there is no room for it.
    #[inline(always)]
    pub fn give(&mut self, buffer: Buffer) -> Result<(), Buffer> {
        let Some(place) = self.spare.get_mut(self.spare_len) else {
            return Err(buffer);
        };
        place.write(buffer);
        self.spare_len += 1;
        Ok(())
    }

    /// Adds a frame that was built while there was [`Outbox::room`].
    #[inline(always)]
    pub fn send(&mut self, frame: Frame) {
        if let Some(place) = self.sent.get_mut(self.sent_len) {
            place.write(frame);
            self.sent_len += 1;
        }
    }

    #[inline(always)]
    pub fn has_sent(&self) -> bool {
        self.sent_len > 0
    }

    /// Takes the sent frames, oldest first.
    #[inline(always)]
    pub fn drain(&mut self) -> impl Iterator<Item = Frame> {
        let sent = self.sent.iter().take(core::mem::take(&mut self.sent_len));
        // SAFETY: the elements below the old length are initialised, and each is read once.
        sent.map(|frame| unsafe { frame.assume_init_read() })
    }
}
