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

/// Of the provider's protocols, a tenant may send fragments, echoes, and errors about packets that
/// were sent to it. The rest could redirect a neighbour, or break another tenant's flows.
#[inline(never)]
fn is_harmless(frame: &Frame, owns: impl Fn(Address) -> bool) -> Option<bool> {
    let is_v4 = frame.is(Frame::IPV4);
    let (protocol, offset, message) = if is_v4 {
        let fragment = u16::from_be_bytes(Ipv4::read(frame.bytes(), NETWORK_AT)?.fragment);
        (frame.protocol, fragment << 3, frame.transport())
    } else if frame.protocol == IPV6_FRAGMENT {
        let fragment = FragmentHeader::read(frame.transport(), 0)?;
        let rest = &frame.transport()[size_of::<FragmentHeader>()..];
        let offset = u16::from_be_bytes(fragment.offset) & !7;
        (fragment.next_header, offset, rest)
    } else {
        (frame.protocol, 0, frame.transport())
    };
    if offset != 0 || !is_provider_protocol(protocol) {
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
