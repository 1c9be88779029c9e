//! Checksums that one side leaves for the other to finish, and virtio-net's header that says so.

use weft_abi::{Plain, layout};
use weft_runtime::Frame;
use weft_runtime::checksum::Sum;

const NEEDS_CHECKSUM: u8 = 1;

layout! {
    pub struct NetHeader {
        flags: u8,
        segmentation: u8,
        header_length: u16,
        segment_size: u16,
        checksum_from: u16,
        checksum_at: u16,
        /// Only in virtio 1.0.
        buffers: u16,
    }
}

/// Where TCP or UDP keeps its checksum, if the frame holds a whole header of either.
#[inline(always)]
fn usual_place(frame: &Frame) -> Option<usize> {
    let at = match frame.protocol {
        6 => 16,
        17 => 6,
        _ => return None,
    };
    (!frame.is(Frame::OPAQUE) && at + 2 <= frame.transport().len()).then_some(at)
}

#[inline(always)]
fn leave_at(frame: &mut Frame, at: usize) {
    frame.flags |= Frame::NO_CHECKSUM;
    frame.checksum_at = at as u8;
}

/// Notes that Linux, on the other end of a virtual port, left the frame's checksum unfinished.
#[inline(always)]
pub fn notice_unfinished(frame: &mut Frame) {
    if frame.is(Frame::FROM_KERNEL)
        && let Some(at) = usual_place(frame)
        && Plain::read(frame.transport(), at) == Some(frame.pseudo_header().folded())
    {
        leave_at(frame, at);
    }
}

impl NetHeader {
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
        if from == usize::from(frame.transport_at) && usual_place(frame) == Some(at) {
            leave_at(frame, at);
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
        notice_unfinished(frame);
        let at = usize::from(frame.checksum_at);
        if takes_unfinished && frame.is(Frame::NO_CHECKSUM) && usual_place(frame) == Some(at) {
            let (from, partial) = (frame.transport_at, frame.pseudo_header().folded());
            partial.write(frame.bytes_mut(), usize::from(from) + at);
            frame.flags &= !Frame::NO_CHECKSUM;
            header.flags = NEEDS_CHECKSUM;
            (header.checksum_from, header.checksum_at) = (from.into(), at as u16);
        }
        frame.finish_checksums();
        header
    }
}
