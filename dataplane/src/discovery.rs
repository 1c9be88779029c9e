//! ARP and IPv6 neighbour discovery, as one kind of message; and the answer to a ping.

use std::mem::offset_of;

use weft_abi::{Address, Plain, layout};
use weft_runtime::packet::Ip;
use weft_runtime::wire::{self, Arp, Ethernet, Icmp, Mac, NETWORK_AT};
use weft_runtime::{Buffer, Frame};

pub const BROADCAST: Mac = [0xff; 6];
/// Ethernet and IPv4, and the lengths of their addresses.
const ARP_FORMAT: [u8; 6] = [0, 1, 8, 0, 6, 4];
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;
/// A router would have lowered it, so this shows that a message is from the link.
const ON_LINK: u8 = 255;
const ALL_NODES: Address =
    Address::from_v6(0xff02_0000_0000_0000_0000_0000_0000_0001_u128.to_be_bytes());

layout! {
    struct NeighbourMessage {
        icmp: Icmp,
        target: [u8; 16],
    }

    struct LinkOption {
        /// 1 for the source's address, 2 for the target's.
        kind: u8,
        words: u8,
        mac: Mac,
    }
}

/// "Who has `target`?", or the answer from `sender`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    pub is_question: bool,
    pub sender: Address,
    pub sender_mac: Mac,
    pub target: Address,
}

/// The Ethernet group of a multicast address.
pub fn group_mac(address: Address) -> Option<Mac> {
    match (address.is_v4(), address.v4(), address.v6()) {
        (true, [255, 255, 255, 255], _) => Some(BROADCAST),
        (true, [224..=239, b, c, d], _) => Some([1, 0, 0x5e, b & 0x7f, c, d]),
        (false, _, [0xff, .., a, b, c, d]) => Some([0x33, 0x33, a, b, c, d]),
        _ => None,
    }
}

pub fn checksum_is_right(frame: &Frame) -> bool {
    frame.is(Frame::NO_CHECKSUM) || frame.pseudo_header().with(frame.transport()).verifies()
}

impl Message {
    /// A gratuitous ARP, or an unsolicited advertisement.
    pub fn announcement(sender: Address, sender_mac: Mac) -> Self {
        let target = if sender.is_v4() {
            sender
        } else {
            Address::default()
        };
        Self {
            is_question: sender.is_v4(),
            sender,
            sender_mac,
            target,
        }
    }

    /// Says that this question's target is at `mac`.
    pub fn answer(&self, mac: Mac) -> Self {
        Self {
            is_question: false,
            sender: self.target,
            sender_mac: mac,
            target: self.sender,
        }
    }

    #[inline]
    pub fn read(frame: &Frame) -> Option<Self> {
        match frame.is(Frame::IPV4 | Frame::IPV6) {
            true if frame.protocol == wire::PROTOCOL_ICMPV6 => Self::read_v6(frame),
            true => None,
            false => Self::read_arp(frame),
        }
    }

    fn read_arp(frame: &Frame) -> Option<Self> {
        let (ethernet, arp) = (
            Ethernet::read(frame.bytes(), 0)?,
            Arp::read(frame.bytes(), NETWORK_AT)?,
        );
        let is_known = ethernet.ethertype == wire::ETHERTYPE_ARP
            && arp.format == ARP_FORMAT
            && matches!(arp.operation, [0, 1 | 2]);
        is_known.then(|| Self {
            is_question: arp.operation == [0, 1],
            sender: Address::from_v4(arp.sender),
            sender_mac: arp.sender_mac,
            target: Address::from_v4(arp.target),
        })
    }

    fn read_v6(frame: &Frame) -> Option<Self> {
        let (icmp, ip) = (frame.icmp()?, frame.ip()?);
        let is_known = matches!(
            (icmp.kind, icmp.code, ip.ttl),
            (SOLICITATION | ADVERTISEMENT, 0, ON_LINK)
        );
        (is_known && checksum_is_right(frame)).then_some(())?;
        let about = Address::from_v6(NeighbourMessage::read(frame.transport(), 0)?.target);
        let option = LinkOption::read(frame.transport(), size_of::<NeighbourMessage>());
        let option = option.filter(|option| matches!((option.kind, option.words), (1 | 2, 1)));
        let sender_mac = option.map_or(Ethernet::read(frame.bytes(), 0)?.source, |option| {
            option.mac
        });
        let is_question = icmp.kind == SOLICITATION;
        let (sender, target) = if is_question {
            (ip.source, about)
        } else {
            (about, ip.destination)
        };
        (!about.is_v4()).then_some(Self {
            is_question,
            sender,
            sender_mac,
            target,
        })
    }

    /// `target_mac` is where an answer goes; a question goes to whoever may have the address.
    pub fn write(&self, buffer: Buffer, target_mac: Mac) -> Frame {
        match self.sender.is_v4() {
            true => self.write_arp(buffer, target_mac),
            false => self.write_v6(buffer, target_mac),
        }
    }

    fn write_arp(&self, buffer: Buffer, target_mac: Mac) -> Frame {
        let mut frame = Frame::new(buffer, NETWORK_AT + size_of::<Arp>());
        let destination = if self.is_question {
            BROADCAST
        } else {
            target_mac
        };
        Ethernet {
            destination,
            source: self.sender_mac,
            ethertype: wire::ETHERTYPE_ARP,
        }
        .write(frame.bytes_mut(), 0);
        let arp = Arp {
            format: ARP_FORMAT,
            operation: [0, if self.is_question { 1 } else { 2 }],
            sender_mac: self.sender_mac,
            sender: self.sender.v4(),
            target_mac,
            target: self.target.v4(),
        };
        arp.write(frame.bytes_mut(), NETWORK_AT);
        frame
    }

    fn write_v6(&self, buffer: Buffer, target_mac: Mac) -> Frame {
        let [.., a, b, c] = self.target.v6();
        let solicited_node =
            Address::from_v6([0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, a, b, c]);
        let (kind, flags, about, destination) = match self.is_question {
            true => (SOLICITATION, 0, self.target, solicited_node),
            // Nobody asked; or someone who has no address yet, and is checking this one.
            false if self.target.is_unspecified() => {
                (ADVERTISEMENT, OVERRIDE, self.sender, ALL_NODES)
            }
            false => (
                ADVERTISEMENT,
                SOLICITED | OVERRIDE,
                self.sender,
                self.target,
            ),
        };
        let ip = Ip {
            source: self.sender,
            destination,
            protocol: wire::PROTOCOL_ICMPV6,
            tos: 0,
            ttl: ON_LINK,
        };
        let (at, length) = (NETWORK_AT + ip.size(), size_of::<NeighbourMessage>());
        let mut frame = Frame::new(buffer, at + length + size_of::<LinkOption>());
        frame.set_macs(
            group_mac(destination).unwrap_or(target_mac),
            self.sender_mac,
        );
        frame.set_ip(&ip);
        let icmp = Icmp {
            kind,
            code: 0,
            checksum: [0; 2],
            rest: [flags, 0, 0, 0],
        };
        NeighbourMessage {
            icmp,
            target: about.v6(),
        }
        .write(frame.bytes_mut(), at);
        LinkOption {
            kind: if self.is_question { 1 } else { 2 },
            words: 1,
            mac: self.sender_mac,
        }
        .write(frame.bytes_mut(), at + length);
        leave_checksum(&mut frame);
        frame
    }
}

fn leave_checksum(frame: &mut Frame) {
    frame.flags |= Frame::NO_CHECKSUM;
    frame.checksum_at = offset_of!(Icmp, checksum) as u8;
}

/// True for a sound ping from a single host.
pub fn is_ping(frame: &Frame) -> bool {
    let request = if frame.is(Frame::IPV4) { 8 } else { 128 };
    let from_a_host = frame
        .ip()
        .is_some_and(|ip| group_mac(ip.source).is_none() && !ip.source.is_unspecified());
    frame
        .icmp()
        .is_some_and(|icmp| (icmp.kind, icmp.code) == (request, 0))
        && from_a_host
        && checksum_is_right(frame)
}

/// The answer to a frame that [`is_ping`], without its Ethernet addresses.
pub fn answer_ping(ping: &Frame, ip: Ip, buffer: Buffer) -> Frame {
    let at = NETWORK_AT + ip.size();
    let mut frame = Frame::new(buffer, at + ping.transport().len());
    frame.set_ip(&Ip {
        source: ip.destination,
        destination: ip.source,
        ttl: 64,
        ..ip
    });
    frame.share().write_bytes(at, ping.transport());
    (if ping.is(Frame::IPV4) { 0_u8 } else { 129 }).write(frame.bytes_mut(), at);
    leave_checksum(&mut frame);
    frame
}
