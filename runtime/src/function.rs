//! A frame as a function sees it, and the ways in which a function may resize one.

use weft_abi::Plain;
use weft_abi::function::{HEADROOM, XdpContext};
use weft_abi::handler::errno::{EACCES, EINVAL};
use weft_abi::handler::region;

use crate::map::Errno;
use crate::wire::NETWORK_AT;
use crate::{Run, Shared};

/// The pointer to the first byte that a packet can grow to.
const LOWEST: u32 = region::DATA_START - HEADROOM as u32;

/// What one run of a function may see of a buffer.
#[repr(C)]
pub struct Window<'p> {
    pub context: XdpContext,
    buffer: Shared<'p>,
    /// The bytes below this pointer still hold someone else's packet.
    own: u32,
    pub device: u32,
    /// Set by everything that gives the function a way to write the packet.
    pub is_changed: bool,
}

impl Default for Window<'_> {
    #[inline(always)]
    fn default() -> Self {
        Self {
            context: XdpContext::zeroed(),
            buffer: Shared::default(),
            own: 0,
            device: 0,
            is_changed: false,
        }
    }
}

impl<'p> Window<'p> {
    /// On the packet of `len` bytes that starts [`HEADROOM`] into `buffer`.
    #[inline(always)]
    pub(crate) fn new(buffer: Shared<'p>, len: u16, side: u32, queue: u32) -> Self {
        let context = XdpContext {
            data: region::DATA_START,
            data_end: region::DATA_START + u32::from(len),
            data_meta: region::DATA_START,
            ingress_ifindex: side,
            rx_queue_index: queue,
            egress_ifindex: 0,
        };
        Self {
            context,
            buffer,
            own: region::DATA_START,
            device: 0,
            is_changed: false,
        }
    }

    /// How far the function has moved the packet's start towards its end, and the packet's length.
    #[inline(always)]
    pub(crate) fn extent(&self) -> (isize, usize) {
        let [_, data, end] = self.edges();
        (
            (data - i64::from(region::DATA_START)) as isize,
            (end - data) as usize,
        )
    }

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
        (self.data_start, window.is_changed) = (meta as u64, true);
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
