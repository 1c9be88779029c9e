//! The source check, for frames that a function or a guest's own stack has written.

use weft_abi::handler::is_provider_protocol;
use weft_abi::{Address, Counter, Plain, layout};
use weft_runtime::Frame;
use weft_runtime::wire::{self, Ipv4, Ipv6, NETWORK_AT};

use super::network::Network;
use crate::chain::Owner;

const IPV6_FRAGMENT: u8 = 44;
/// The size of an ICMP header, after which an error quotes a packet.
const QUOTE_AT: usize = 8;

layout! {
    struct FragmentHeader {
        next_header: u8,
        reserved: u8,
        /// The offset in units of 8 bytes, above three bits of flags.
        offset: [u8; 2],
        identification: [u8; 4],
    }
}

/// Passes a parsed frame that the guest, or the operator on its behalf, may send.
#[inline(always)]
pub fn check(frame: &Frame, network: &Network, sender: Owner, mtu: usize) -> Result<(), Counter> {
    let owns =
        |address| network.owns(address) || sender == Owner::Operator && network.is_extra(address);
    let is_allowed = frame.ip().is_some_and(|ip| {
        owns(ip.source)
            && (!is_provider_protocol(ip.protocol) || is_harmless(frame, owns) == Some(true))
    });
    if !is_allowed {
        return Err(Counter::DropForbidden);
    }
    match frame.bytes().len() - NETWORK_AT > mtu {
        true => Err(Counter::DropTooBig),
        false => Ok(()),
    }
}

/// A parsed packet's protocol and its bytes from that header on, unless it is a later fragment.
#[inline(always)]
pub fn first_piece(frame: &Frame) -> Option<(u8, &[u8])> {
    let (protocol, bytes) = (frame.protocol, frame.transport());
    if !frame.is(Frame::OPAQUE) {
        return Some((protocol, bytes));
    }
    let (piece, offset) = if frame.is(Frame::IPV4) {
        let fragment = Ipv4::read(frame.bytes(), NETWORK_AT)
            .unwrap_or_default()
            .fragment;
        ((protocol, bytes), u16::from_be_bytes(fragment) << 3)
    } else if let (IPV6_FRAGMENT, Some(fragment)) = (protocol, FragmentHeader::read(bytes, 0)) {
        let piece = (fragment.next_header, &bytes[size_of::<FragmentHeader>()..]);
        (piece, u16::from_be_bytes(fragment.offset) & !7)
    } else {
        ((protocol, bytes), 0)
    };
    (offset == 0).then_some(piece)
}

/// Of the provider's protocols, a tenant may send fragments, echoes, and errors about packets that
/// were sent to it. The rest could redirect a neighbour, or break another tenant's flows.
#[inline(never)]
fn is_harmless(frame: &Frame, owns: impl Fn(Address) -> bool) -> Option<bool> {
    let is_v4 = frame.is(Frame::IPV4);
    let Some((protocol, message)) = first_piece(frame) else {
        return Some(true);
    };
    if !is_provider_protocol(protocol) {
        return Some(true);
    }
    let about = match (is_v4, protocol, *message.first()?) {
        (true, wire::PROTOCOL_ICMP, 0 | 8) | (false, wire::PROTOCOL_ICMPV6, 128 | 129) => {
            return Some(true);
        }
        // A later fragment could overwrite the quote.
        _ if frame.is(Frame::OPAQUE) => return None,
        (true, wire::PROTOCOL_ICMP, 3 | 11 | 12) => {
            Address::from_v4(Ipv4::read(message, QUOTE_AT)?.destination)
        }
        (false, wire::PROTOCOL_ICMPV6, 1..=4) => {
            Address::from_v6(Ipv6::read(message, QUOTE_AT)?.destination)
        }
        _ => return None,
    };
    Some(owns(about))
}
