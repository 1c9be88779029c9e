//! Frames built by etherparse, whose checksums are computed from scratch.

use std::net::{IpAddr, SocketAddr};

use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::{Icmpv4Type, Icmpv6Type, IpHeaders, LaxNetSlice, LaxSlicedPacket};
use etherparse::{PacketBuilder, PacketBuilderStep, TransportSlice};

pub fn at(address: &str) -> SocketAddr {
    address.parse().unwrap()
}

pub fn ip(from: IpAddr, to: IpAddr, ttl: u8) -> PacketBuilderStep<IpHeaders> {
    let ethernet = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2]);
    match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), ttl),
        (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), ttl),
        _ => panic!("{from} cannot reach {to}"),
    }
}

pub fn udp(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    let (mut frame, ip) = (Vec::new(), ip(from.ip(), to.ip(), 64));
    ip.udp(from.port(), to.port())
        .write(&mut frame, payload)
        .unwrap();
    frame
}

/// `flags` holds some of the letters S, A, F and R.
pub fn tcp(from: SocketAddr, to: SocketAddr, flags: &str, payload: &[u8]) -> Vec<u8> {
    let mut tcp = ip(from.ip(), to.ip(), 64).tcp(from.port(), to.port(), 1, 512);
    for flag in flags.chars() {
        tcp = match flag {
            'S' => tcp.syn(),
            'A' => tcp.ack(1),
            'F' => tcp.fin(),
            _ => tcp.rst(),
        };
    }
    let mut frame = Vec::new();
    tcp.write(&mut frame, payload).unwrap();
    frame
}

/// The id is the port of the one who asks.
pub fn ping(from: SocketAddr, to: SocketAddr, is_reply: bool) -> Vec<u8> {
    let (mut frame, ip) = (Vec::new(), ip(from.ip(), to.ip(), 64));
    match (from.is_ipv4(), is_reply) {
        (true, false) => ip
            .icmpv4_echo_request(from.port(), 1)
            .write(&mut frame, b"ping"),
        (true, true) => ip
            .icmpv4_echo_reply(to.port(), 1)
            .write(&mut frame, b"ping"),
        (false, false) => ip
            .icmpv6_echo_request(from.port(), 1)
            .write(&mut frame, b"ping"),
        (false, true) => ip
            .icmpv6_echo_reply(to.port(), 1)
            .write(&mut frame, b"ping"),
    }
    .unwrap();
    frame
}

/// Tells `to` that a packet was too big, quoting it from its IP header on.
pub fn too_big(from: IpAddr, to: IpAddr, about: &[u8]) -> Vec<u8> {
    let (mut frame, ip, quoted) = (Vec::new(), ip(from, to, 64), &about[14..]);
    let needed = DestUnreachableHeader::FragmentationNeeded { next_hop_mtu: 1280 };
    match from.is_ipv4() {
        true => ip
            .icmpv4(Icmpv4Type::DestinationUnreachable(needed))
            .write(&mut frame, quoted),
        false => ip
            .icmpv6(Icmpv6Type::PacketTooBig { mtu: 1280 })
            .write(&mut frame, quoted),
    }
    .unwrap();
    frame
}

pub fn tagged(frame: &[u8]) -> Vec<u8> {
    [&frame[..12], &[0x81, 0, 0, 7], &frame[12..]].concat()
}

/// With its MAC addresses swapped.
pub fn bounced(frame: &[u8]) -> Vec<u8> {
    [&frame[6..12], &frame[..6], &frame[12..]].concat()
}

/// The source and the destination of a TCP or UDP packet.
pub fn ends(frame: &[u8]) -> [SocketAddr; 2] {
    let packet = LaxSlicedPacket::from_ethernet(frame).unwrap();
    let [from, to]: [IpAddr; 2] = match packet.net.unwrap() {
        LaxNetSlice::Ipv4(ip) => [ip.header().source(), ip.header().destination()].map(Into::into),
        LaxNetSlice::Ipv6(ip) => [ip.header().source(), ip.header().destination()].map(Into::into),
        LaxNetSlice::Arp(_) => panic!("ARP has no ports"),
    };
    let ports = match packet.transport.unwrap() {
        TransportSlice::Udp(udp) => [udp.source_port(), udp.destination_port()],
        TransportSlice::Tcp(tcp) => [tcp.source_port(), tcp.destination_port()],
        _ => panic!("ICMP has no ports"),
    };
    [(from, ports[0]).into(), (to, ports[1]).into()]
}
