//! Packets as functions see them, and the ways in which a function may resize one.

use weft_abi::Plain;
use weft_abi::function::{HEADROOM, Verdict, XdpContext};
use weft_abi::handler::errno::{EACCES, EINVAL};
use weft_abi::handler::{MAX_DATA, region};

use crate::map::Errno;
use crate::wire::NETWORK_AT;
use crate::{Run, Shared};

/// The pointer to the first byte that a packet can grow to.
const LOWEST: u32 = region::DATA_START - HEADROOM as u32;

/// A packet on its way through a function.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Packet<'p> {
    buffer: Shared<'p>,
    start: u16,
    len: u16,
    verdict: u32,
    /// The device that [`Verdict::Redirect`] names.
    pub device: u32,
    pub(crate) has_faulted: bool,
}

impl<'p> Packet<'p> {
    /// No packet grows into this many bytes at its buffer's end, so they can always be read.
    pub const SLACK: usize = 128;

    /// The packet at `start` of `buffer`, if it has [`HEADROOM`] and [`Packet::SLACK`], and is at
    /// most [`MAX_DATA`] long.
    #[inline(always)]
    pub fn new(buffer: Shared<'p>, start: usize, len: usize) -> Option<Self> {
        let buffer = buffer.skip(start.checked_sub(HEADROOM)?)?;
        let buffer = buffer.range(
            0,
            buffer
                .len()
                .checked_sub(Self::SLACK)?
                .min(HEADROOM + MAX_DATA),
        )?;
        buffer.range(HEADROOM, len)?;
        Some(Self {
            buffer,
            start: HEADROOM as u16,
            len: len as u16,
            verdict: 0,
            device: 0,
            has_faulted: false,
        })
    }

    /// An unknown verdict counts as [`Verdict::Aborted`], as does a fault.
    #[inline(always)]
    pub fn verdict(&self) -> Verdict {
        Verdict::from_number(self.verdict).unwrap_or(Verdict::Aborted)
    }

    /// How far the function moved the packet's start towards its end.
    #[inline(always)]
    pub fn moved(&self) -> isize {
        self.start as isize - HEADROOM as isize
    }

    #[inline(always)]
    pub fn bytes(&self) -> Shared<'p> {
        self.buffer
            .range(self.start.into(), self.len.into())
            .unwrap_or_default()
    }

    /// The packet as it was made. A function runs on it from there, whatever the last one did.
    #[inline(always)]
    pub(crate) fn open(&self, side: u32, queue: u32) -> (Shared<'p>, Window<'p>) {
        let data = self
            .buffer
            .range(HEADROOM, self.len.into())
            .unwrap_or_default();
        let context = XdpContext {
            data: region::DATA_START,
            data_end: region::DATA_START + u32::from(data.len() as u16),
            data_meta: region::DATA_START,
            ingress_ifindex: side,
            rx_queue_index: queue,
            egress_ifindex: 0,
        };
        (
            data,
            Window {
                context,
                buffer: self.buffer,
                own: region::DATA_START,
                device: 0,
            },
        )
    }

    #[inline(always)]
    pub(crate) fn close(&mut self, window: &Window<'_>, verdict: u32) {
        self.start = (window.context.data - LOWEST) as u16;
        self.len = (window.context.data_end - window.context.data) as u16;
        (self.verdict, self.device) = (verdict, window.device);
    }
}

/// What one run of a function may see of a buffer.
#[repr(C)]
pub struct Window<'p> {
    pub context: XdpContext,
    buffer: Shared<'p>,
    /// The bytes below this pointer still hold someone else's packet.
    own: u32,
    pub device: u32,
}

impl Default for Window<'_> {
    #[inline(always)]
    fn default() -> Self {
        Self {
            context: XdpContext::zeroed(),
            buffer: Shared::default(),
            own: 0,
            device: 0,
        }
    }
}

impl<'p> Window<'p> {
    #[inline(always)]
    fn between(&self, from: i64, to: i64) -> Result<Shared<'p>, Errno> {
        let offset = (from - i64::from(LOWEST)) as usize;
        self.buffer
            .range(offset, (to - from) as usize)
            .ok_or(EINVAL)
    }

    /// The starts of the metadata and of the packet, and the packet's end.
    #[inline(always)]
    fn edges(&self) -> [i64; 3] {
        let context = &self.context;
        [context.data_meta, context.data, context.data_end].map(i64::from)
    }

    /// The packet without its metadata.
    #[inline(always)]
    pub(crate) fn packet(&self) -> Shared<'p> {
        let [_, data, end] = self.edges();
        self.between(data, end).unwrap_or_default()
    }
}

impl Run<'_, '_> {
    /// Keeps a function's metadata from the next one.
    #[inline(always)]
    pub fn forget_metadata(&mut self) {
        let data = self.window.context.data;
        (self.data, self.data_start) = (self.window.packet(), data.into());
        self.window.context.data_meta = data;
    }

    #[inline(always)]
    pub(crate) fn adjust_head(&mut self, delta: i64) -> Result<u64, Errno> {
        let [meta, data, end] = self.window.edges();
        if data + delta > end - NETWORK_AT as i64 {
            return Err(EINVAL);
        }
        let metadata = self.window.between(meta, data)?;
        self.resize([meta + delta, data + delta, end])?;
        self.data.copy_from(0, metadata);
        Ok(0)
    }

    #[inline(always)]
    pub(crate) fn adjust_meta(&mut self, delta: i64) -> Result<u64, Errno> {
        let [meta, data, end] = self.window.edges();
        self.window.between(meta + delta, data)?;
        if (data - meta - delta) % 4 != 0 {
            return Err(EACCES);
        }
        self.resize([meta + delta, data, end])
    }

    #[inline(always)]
    pub(crate) fn adjust_tail(&mut self, delta: i64) -> Result<u64, Errno> {
        let [meta, data, end] = self.window.edges();
        if end + delta < data + NETWORK_AT as i64 {
            return Err(EINVAL);
        }
        if delta > 0 {
            self.window.between(end, end + delta)?.clear();
        }
        self.resize([meta, data, end + delta])
    }

    #[inline(always)]
    fn resize(&mut self, [meta, data, end]: [i64; 3]) -> Result<u64, Errno> {
        let window = &mut self.window;
        self.data = window.between(meta, end)?;
        self.data_start = meta as u64;
        if meta < window.own.into() {
            window.between(meta, window.own.into())?.clear();
            window.own = meta as u32;
        }
        let context = &mut window.context;
        (context.data_meta, context.data, context.data_end) =
            (meta as u32, data as u32, end as u32);
        Ok(0)
    }
}
