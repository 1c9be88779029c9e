//! VXLAN's headers, as RFC 7348 has them.

use std::mem::offset_of;

use weft_abi::{Address, Plain, layout};
use weft_runtime::Frame;
use weft_runtime::packet::Ip;
use weft_runtime::wire::{NETWORK_AT, PROTOCOL_UDP, Ports, Udp};

use crate::lane::source;

const PORT: [u8; 2] = 4789_u16.to_be_bytes();
const HAS_VNI: u8 = 0x08;
/// The source ports, which carry a hash of the flow for the sake of routers and NICs.
const FIRST_PORT: u32 = 49_152;
const TTL: u8 = 64;

layout! {
    struct Header {
        udp: Udp,
        flags: [u8; 4],
        /// Above a reserved byte.
        vni: [u8; 4],
    }
}

/// True if a receiver could take this parsed packet, or what it is a fragment of, for VXLAN.
#[inline(always)]
pub fn looks_like_vxlan(frame: &mut Frame) -> bool {
    // A handler says where its checksum goes, and could have it spell the port.
    if frame.is(Frame::NO_CHECKSUM) && usize::from(frame.checksum_at) < size_of::<Ports>() {
        frame.finish_checksums();
    }
    source::first_piece(frame).is_some_and(|(protocol, bytes)| {
        protocol == PROTOCOL_UDP
            && Ports::read(bytes, 0).is_none_or(|ports| ports.destination == PORT)
    })
}

/// Puts a parsed and finished frame in a packet, all but its Ethernet addresses.
#[inline(always)]
pub fn wrap(frame: &mut Frame, (source, destination): (Address, Address), vni: u32) {
    let hash = (frame.flow()).map_or(0, |(_, flow)| flow.lane((1 << 16) - FIRST_PORT));
    let ip = Ip {
        source,
        destination,
        protocol: PROTOCOL_UDP,
        tos: 0,
        ttl: TTL,
    };
    let udp = Udp {
        ports: Ports {
            source: ((FIRST_PORT + hash) as u16).to_be_bytes(),
            destination: PORT,
        },
        length: ((size_of::<Header>() + frame.bytes().len()) as u16).to_be_bytes(),
        checksum: [0; 2],
    };
    let header = Header {
        udp,
        flags: [HAS_VNI, 0, 0, 0],
        vni: (vni << 8).to_be_bytes(),
    };
    frame.prepend((NETWORK_AT + ip.size() + size_of::<Header>()) as u8);
    frame.set_ip(&ip);
    header.write(frame.bytes_mut(), NETWORK_AT + ip.size());
    // IPv6 has no header checksum, and so insists on this one.
    if !source.is_v4() {
        frame.leave_checksum(offset_of!(Udp, checksum) as u8);
    }
}

/// The VNI, if this parsed frame is a whole VXLAN packet.
#[inline(always)]
pub fn vni(frame: &Frame) -> Option<u32> {
    let header = Header::read(frame.transport(), 0)?;
    let is_vxlan = (frame.protocol, header.udp.ports.destination) == (PROTOCOL_UDP, PORT)
        && !frame.is(Frame::OPAQUE)
        && header.flags[0] & HAS_VNI != 0
        && usize::from(u16::from_be_bytes(header.udp.length)) == frame.transport().len();
    is_vxlan.then_some(u32::from_be_bytes(header.vni) >> 8)
}

/// Leaves the frame within a packet that has a [`vni`], not parsed.
#[inline(always)]
pub fn unwrap(frame: &mut Frame) {
    frame.advance(usize::from(frame.transport_at) + size_of::<Header>());
    frame.flags &= Frame::FROM_KERNEL;
    (frame.protocol, frame.transport_at) = (0, 0);
}
