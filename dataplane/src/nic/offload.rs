//! Checksums that one side leaves for the other to finish, and virtio-net's header that says so.

use weft_abi::{Plain, layout};
use weft_runtime::Frame;
use weft_runtime::checksum::Sum;

use crate::port::train::Train;

const NEEDS_CHECKSUM: u8 = 1;
const SEGMENT_TCP_V4: u8 = 1;
const SEGMENT_TCP_V6: u8 = 4;

layout! {
    pub struct NetHeader {
        flags: u8,
        segmentation: u8,
        header_length: u16,
        segment_size: u16,
        checksum_from: u16,
        checksum_at: u16,
        /// Only in virtio 1.0, or with buffers that merge.
        buffers: u16,
    }
}

impl NetHeader {
    /// The size without `buffers`.
    pub const SHORT: usize = size_of::<Self>() - size_of::<u16>();

    /// What Linux is to do with a train that starts with `first`.
    #[inline(always)]
    pub fn for_train(first: &Frame, train: &Train) -> Self {
        let mut header = Self::zeroed();
        if first.is(Frame::DELEGATED) {
            header.flags = NEEDS_CHECKSUM;
            header.checksum_from = first.transport_at.into();
            header.checksum_at = first.checksum_at.into();
        }
        if train.cars > 1 {
            header.segmentation = match first.is(Frame::IPV4) {
                true => SEGMENT_TCP_V4,
                false => SEGMENT_TCP_V6,
            };
            (header.header_length, header.segment_size) = (train.headers.into(), train.segment);
        }
        header
    }

    /// Parses a frame that came with this header. Any checksum but TCP's or UDP's is finished
    /// first, since it could land on a field that is about to be checked.
    #[inline(always)]
    pub fn accept(&self, frame: &mut Frame) -> Option<()> {
        (self.segmentation == 0).then_some(())?;
        frame.parse()?;
        if self.flags & NEEDS_CHECKSUM == 0 {
            return Some(());
        }
        let (from, at) = (self.checksum_from.into(), self.checksum_at.into());
        if from == usize::from(frame.transport_at)
            && frame.usual_checksum_at().map(usize::from) == Some(at)
        {
            frame.leave_checksum(at as u8);
            return Some(());
        }
        let checksum = match Sum::default().with(frame.bytes().get(from..)?).checksum() {
            [0, 0] => [0xff; 2],
            checksum => checksum,
        };
        checksum.write(frame.bytes_mut(), from + at)?;
        (frame.flags, frame.protocol, frame.transport_at) = (0, 0, 0);
        frame.parse()
    }

    /// Readies a frame for the guest, and returns its header.
    #[inline(always)]
    pub fn offer(frame: &mut Frame, takes_unfinished: bool) -> Self {
        let mut header = Self {
            buffers: 1,
            ..Self::zeroed()
        };
        if takes_unfinished && frame.delegate_checksum() {
            header.flags = NEEDS_CHECKSUM;
            header.checksum_from = frame.transport_at.into();
            header.checksum_at = frame.checksum_at.into();
        }
        frame.finish_checksums();
        header
    }
}
