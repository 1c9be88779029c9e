//! The segments that the slow path reads and writes.

use etherparse::TcpOptionElement::{
    MaximumSegmentSize, Noop, SelectiveAcknowledgementPermitted, Timestamp, WindowScale,
};
use etherparse::{TcpHeader, TcpHeaderSlice};
use weft_guest_driver::Shared;

use crate::tcp::layout::{self, Envelope, FlowKey};

const MAX_SCALE: u8 = 14;

/// What a SYN says its sender can do. In other segments only the timestamp counts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Offer {
    pub mss: Option<u16>,
    pub scale: Option<u8>,
    pub sack: bool,
    pub timestamp: Option<u32>,
    pub ecn: bool,
}

impl Offer {
    pub fn features(&self) -> u32 {
        let features = [
            (self.timestamp.is_some(), layout::HAS_TIMESTAMPS),
            (self.sack, layout::HAS_SACK),
            (self.ecn, layout::HAS_ECN),
            (self.scale.is_some(), layout::HAS_SCALING),
        ];
        features
            .iter()
            .filter(|(has, _)| *has)
            .map(|(_, bit)| bit)
            .sum()
    }
}

/// A segment that has arrived.
pub struct Segment<'q> {
    pub key: FlowKey,
    pub header: TcpHeader,
    pub offer: Offer,
    pub payload: Shared<'q>,
}

/// What the handlers pass on.
pub enum Stray<'q> {
    Segment(Segment<'q>),
    /// An ICMP error, about our segment with this sequence number.
    Error(FlowKey, u32),
}

impl<'q> Stray<'q> {
    pub fn read(entry: Shared<'q>) -> Option<Self> {
        let envelope: Envelope = entry.read(0)?;
        let transport = entry.skip(size_of::<Envelope>())?;
        let mut bytes = [0; TcpHeader::MAX_LEN];
        let length = transport.len().min(bytes.len());
        transport.read_bytes(0, &mut bytes[..length])?;
        let key = |local_port, remote_port| FlowKey {
            local: envelope.local,
            remote: envelope.remote,
            local_port,
            remote_port,
            reserved: 0,
        };
        if envelope.is_error != 0 {
            let [a, b, c, d, e, f, g, h, ..] = bytes;
            let key = key(u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d]));
            return Some(Self::Error(key, u32::from_be_bytes([e, f, g, h])));
        }
        let header = TcpHeaderSlice::from_slice(&bytes[..length])
            .ok()?
            .to_header();
        Some(Self::Segment(Segment {
            key: key(header.destination_port, header.source_port),
            offer: read_offer(&header),
            payload: transport.skip(header.header_len())?,
            header,
        }))
    }
}

/// etherparse stops at an option that it does not know, such as Fast Open's or Multipath's.
fn read_offer(header: &TcpHeader) -> Offer {
    let mut offer = Offer {
        ecn: header.syn && header.ece && header.cwr != header.ack,
        ..Offer::default()
    };
    let mut rest = header.options.as_slice();
    loop {
        let (kind, length) = match *rest {
            [1, ..] => (1, 1),
            [kind @ 2..=255, length @ 2..=255, ..] => (kind, length.into()),
            _ => return offer,
        };
        let Some((option, after)) = rest.split_at_checked(length) else {
            return offer;
        };
        match (kind, option) {
            (2, &[_, _, high, low]) => offer.mss = Some(u16::from_be_bytes([high, low])),
            (3, &[_, _, scale]) => offer.scale = Some(scale.min(MAX_SCALE)),
            (4, [_, _]) => offer.sack = true,
            (8, &[_, _, a, b, c, d, _, _, _, _]) => {
                offer.timestamp = Some(u32::from_be_bytes([a, b, c, d]));
            }
            _ => {}
        }
        rest = after;
    }
}

impl Segment<'_> {
    /// The answer to a segment that belongs to no connection. RFC 9293, 3.10.7.1.
    pub fn reset(&self) -> TcpHeader {
        let theirs = &self.header;
        let length = self.payload.len() as u32 + u32::from(theirs.syn) + u32::from(theirs.fin);
        let mut header = match theirs.ack {
            true => header(&self.key, theirs.acknowledgment_number, None),
            false => header(
                &self.key,
                0,
                Some(theirs.sequence_number.wrapping_add(length)),
            ),
        };
        header.rst = true;
        header
    }
}

pub fn header(key: &FlowKey, sequence: u32, acknowledgement: Option<u32>) -> TcpHeader {
    let mut header = TcpHeader::new(key.local_port, key.remote_port, sequence, 0);
    header.ack = acknowledgement.is_some();
    header.acknowledgment_number = acknowledgement.unwrap_or(0);
    header
}

/// Adds the options of `offer`. `echo` is the peer's timestamp.
pub fn with_options(mut header: TcpHeader, offer: &Offer, echo: u32) -> TcpHeader {
    let mut options = Vec::with_capacity(8);
    options.extend(offer.mss.map(MaximumSegmentSize));
    match (offer.sack, offer.timestamp) {
        (true, _) => options.push(SelectiveAcknowledgementPermitted),
        (false, Some(_)) => options.extend([Noop, Noop]),
        (false, None) => {}
    }
    options.extend(offer.timestamp.map(|value| Timestamp(value, echo)));
    options.extend(offer.scale.map(WindowScale));
    header.set_options(&options).expect("these options fit");
    (header.ece, header.cwr) = (offer.ecn, offer.ecn && !header.ack);
    header
}

/// True if sequence number or timestamp `a` comes after `b`.
pub fn is_after(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32) > 0
}
