//! The numbers that the network must not predict: initial sequence numbers, ports and cookies.

use std::hash::Hasher;
use std::time::Duration;

use siphasher::sip::SipHasher24;
use weft_abi::Plain;

use super::segment::Offer;
use crate::tcp::layout::FlowKey;

/// A cookie is good for one to two of these.
pub const COOKIE_PERIOD: Duration = Duration::from_secs(64);
const COOKIE_SIZES: [u16; 4] = [536, 1220, 1440, 1460];
/// A cookie's low bits hold the offer: two for the size, four for the scale, and one for SACK.
const OFFER_BITS: u32 = 0x7f;
const NO_SCALE: u8 = 15;

#[derive(Clone, Copy)]
enum Purpose {
    Sequence,
    Timestamp,
    Port,
    Cookie,
}

pub struct Secrets(SipHasher24);

impl Secrets {
    pub fn new([low, high]: [u64; 2]) -> Self {
        Self(SipHasher24::new_with_keys(low, high))
    }

    fn hash(&self, purpose: Purpose, key: &FlowKey, more: [u32; 3]) -> u32 {
        let mut hasher = self.0;
        hasher.write(key.as_bytes());
        hasher.write(more.as_bytes());
        hasher.write_u8(purpose as u8);
        hasher.finish() as u32
    }

    /// RFC 6528, with Linux's tick of 64 ns.
    pub fn initial_sequence(&self, key: &FlowKey, now: Duration) -> u32 {
        let ticks = (now.as_nanos() / 64) as u32;
        self.hash(Purpose::Sequence, key, [0; 3])
            .wrapping_add(ticks)
    }

    pub fn timestamp_offset(&self, key: &FlowKey) -> u32 {
        self.hash(Purpose::Timestamp, key, [0; 3])
    }

    pub fn port_offset(&self, key: &FlowKey) -> u32 {
        self.hash(Purpose::Port, key, [0; 3])
    }

    fn seal(&self, key: &FlowKey, sequence: u32, period: u32, bits: u32) -> u32 {
        self.hash(Purpose::Cookie, key, [sequence, period, bits]) & !OFFER_BITS | bits
    }

    /// An initial sequence number from which the SYN with this `sequence` can be recalled.
    pub fn cookie(&self, key: &FlowKey, sequence: u32, offer: &Offer, now: Duration) -> u32 {
        let fitting = |&size: &u16| Some(size) <= offer.mss;
        let size = COOKIE_SIZES.iter().rposition(fitting).unwrap_or(0) as u32;
        let scale = u32::from(offer.scale.unwrap_or(NO_SCALE));
        let bits = size | scale << 2 | u32::from(offer.sack) << 6;
        self.seal(key, sequence, period(now), bits)
    }

    /// What the SYN offered, but for timestamps and ECN, if the cookie is one of ours.
    pub fn recall(
        &self,
        key: &FlowKey,
        sequence: u32,
        cookie: u32,
        now: Duration,
    ) -> Option<Offer> {
        let bits = cookie & OFFER_BITS;
        let periods = [period(now), period(now).wrapping_sub(1)];
        let is_ours = |period| self.seal(key, sequence, period, bits) == cookie;
        periods.into_iter().any(is_ours).then(|| Offer {
            mss: Some(COOKIE_SIZES[bits as usize & 3]),
            scale: Some((bits >> 2 & 15) as u8).filter(|&scale| scale != NO_SCALE),
            sack: bits >> 6 == 1,
            ..Offer::default()
        })
    }
}

fn period(now: Duration) -> u32 {
    (now.as_secs() / COOKIE_PERIOD.as_secs()) as u32
}
