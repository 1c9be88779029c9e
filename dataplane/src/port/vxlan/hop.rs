//! The next hop to a peer: the peer itself, or a gateway. All workers share what is known of it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use weft_runtime::wire::Mac;

use super::table::number;
use crate::lane::neighbours::{FRESH, Lookup, RETRY};

#[derive(Default)]
pub struct Hop {
    /// Zero until it has answered.
    mac: AtomicU64,
    ask_at: AtomicU64,
    /// It was heard from since `ask_at` was set.
    has_answered: AtomicBool,
}

impl Hop {
    #[inline(always)]
    pub fn look_up(&self, now: u64) -> Lookup {
        let mut ask = false;
        if now >= self.ask_at.load(Relaxed) {
            ask = !self.has_answered.swap(false, Relaxed);
            (self.ask_at).store(now + if ask { RETRY } else { FRESH }, Relaxed);
        }
        let [_, _, mac @ ..] = self.mac.load(Relaxed).to_be_bytes();
        Lookup {
            mac: Some(mac).filter(|mac| *mac != [0; 6]),
            ask,
        }
    }

    pub fn learn(&self, mac: Mac) {
        self.mac.store(number(mac), Relaxed);
        self.has_answered.store(true, Relaxed);
    }
}
