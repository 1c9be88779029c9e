//! Which peer each MAC address was last heard from. It has a fixed size, and all workers share it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use weft_runtime::wire::Mac;

const SET_BITS: u32 = 10;
const WAYS: usize = 4;

/// Each entry is an address above a peer's number, or zero. Losing one costs only a flood.
pub struct Table(Box<[[AtomicU64; WAYS]]>);

pub fn number([a, b, c, d, e, f]: Mac) -> u64 {
    u64::from_be_bytes([0, 0, a, b, c, d, e, f])
}

impl Table {
    pub fn new() -> Self {
        Self((0..1 << SET_BITS).map(|_| Default::default()).collect())
    }

    #[inline(always)]
    fn set(&self, mac: u64) -> &[AtomicU64; WAYS] {
        &self.0[(mac.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SET_BITS)) as usize]
    }

    #[inline(always)]
    pub fn find(&self, mac: Mac) -> Option<u16> {
        let mac = number(mac);
        let mut entries = self.set(mac).iter().map(|entry| entry.load(Relaxed));
        let found = entries.find(|&entry| entry >> 16 == mac && entry != 0);
        found.map(|entry| entry as u16)
    }

    #[inline(always)]
    pub fn learn(&self, mac: Mac, peer: u16) {
        // Writing only what is new keeps the cache line shared.
        if self.find(mac) == Some(peer) || mac[0] & 1 != 0 {
            return;
        }
        let (mac, set) = (number(mac), self.set(number(mac)));
        let holding = |mac| set.iter().find(|entry| entry.load(Relaxed) >> 16 == mac);
        let place = holding(mac).or_else(|| holding(0));
        let place = place.unwrap_or_else(|| &set[fastrand::usize(..WAYS)]);
        place.store(mac << 16 | u64::from(peer), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_follows_its_host_and_is_never_found_at_another() {
        let (table, mac) = (Table::new(), |n: u16| [2, 0, 0, 0, (n >> 8) as u8, n as u8]);
        table.learn(mac(1), 0);
        table.learn(mac(1), 7);
        table.learn([0xff; 6], 7);
        assert_eq!((table.find(mac(1)), table.find([0xff; 6])), (Some(7), None));
        (0..=u16::MAX).for_each(|host| table.learn(mac(host), host));
        assert!((0..=u16::MAX).all(|host| table.find(mac(host)).is_none_or(|peer| peer == host)));
    }
}
