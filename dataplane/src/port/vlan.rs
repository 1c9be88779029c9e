//! VLAN tags, which a frame has only while it is on a port.

use weft_abi::{Plain, layout};
use weft_runtime::Frame;
use weft_runtime::wire::{ETHERTYPE_VLAN, Mac, NETWORK_AT};

pub const TAG: usize = 4;
const ID_BITS: u16 = 0xfff;

layout! {
    struct Tagged {
        macs: [Mac; 2],
        ethertype: [u8; 2],
        /// The VLAN, below four bits of priority.
        control: [u8; 2],
    }
}

#[inline(always)]
fn read(frame: &Frame) -> Option<Tagged> {
    Tagged::read(frame.bytes(), 0).filter(|start| start.ethertype == ETHERTYPE_VLAN)
}

#[inline(always)]
pub fn network_at(frame: &Frame) -> usize {
    NETWORK_AT + read(frame).map_or(0, |_| TAG)
}

/// The VLAN that a tag's control field names. Zero is none: such a tag only gives a priority.
#[inline(always)]
pub fn id(control: u16) -> u16 {
    control & ID_BITS
}

/// Takes the tag off a frame that has not been parsed, and returns its control field.
#[inline(always)]
pub fn untag(frame: &mut Frame) -> Option<u16> {
    let start = read(frame)?;
    frame.advance(TAG);
    start.macs.write(frame.bytes_mut(), 0);
    Some(u16::from_be_bytes(start.control))
}

/// After this only `transport_at` still tells where the headers are.
#[inline(always)]
pub fn tag(frame: &mut Frame, control: u16) {
    let macs = Plain::read(frame.bytes(), 0).unwrap_or_default();
    frame.prepend(TAG as u8);
    frame.transport_at += TAG as u8;
    let start = Tagged {
        macs,
        ethertype: ETHERTYPE_VLAN,
        control: control.to_be_bytes(),
    };
    start.write(frame.bytes_mut(), 0);
}
