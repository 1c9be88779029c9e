//! What one lane has used of its worker, and what it may use next.

use crate::inbox::QUOTA;
use crate::settings::Share;

/// The cycles that one visit should take. A lane that turns up waits about this long.
pub const SLICE: u64 = 40_000;
/// How much of a cap, in nanoseconds, can be saved up.
const CREDIT: u64 = 2_000_000;
/// How many cycles a lane may borrow to keep up with a sender on its own worker.
const OVERDRAFT: u64 = 2000 * SLICE;
const USUAL_BURST: usize = 64;
/// What waking a guest costs the worker. It is not measured, since the guest may run meanwhile.
const WAKEUP: u64 = 3_000;

/// What one visit did.
#[derive(Clone, Copy, Default)]
pub struct Bill {
    /// The cycles of the visit itself.
    pub cycles: u64,
    /// The lane's part of what the ports cost, for the frames that it took and sent.
    pub port_cycles: u64,
    /// The same, for those that its inbox refused.
    pub refusal_cycles: u64,
    /// Packets, queue entries and timers.
    pub items: u64,
    pub received_bytes: u64,
    pub sent_bytes: u64,
}

/// A token bucket, kept as the time at which its debt is paid.
#[derive(Clone, Copy, Default)]
struct Cap {
    clear_at: u64,
    /// Nanoseconds for one unit. Zero means no cap.
    price: f64,
}

impl Cap {
    fn spend(&mut self, amount: u64, now: u64) {
        if self.price > 0.0 {
            let cost = (amount as f64 * self.price) as u64;
            self.clear_at = self
                .clear_at
                .max(now.saturating_sub(CREDIT))
                .saturating_add(cost);
        }
    }
}

#[derive(Default)]
pub struct Account {
    /// Cycles over the weight, in 256ths.
    pub used: u64,
    /// The inverse of the weight, in 2²⁴ths.
    scale: u64,
    /// The most of each kind of work that the next visit takes.
    pub burst: usize,
    largest_burst: usize,
    pub worked_at: u64,
    pub has_priority: bool,
    /// It had work left after its last visit, or was passed over.
    pub is_backlogged: bool,
    /// The guest has been told that it must kick.
    pub is_told: bool,
    is_capped: bool,
    /// For cycles, bytes received and bytes sent.
    caps: [Cap; 3],
}

impl Account {
    pub fn set_share(&mut self, share: &Share, lanes: usize, cycles_per_second: f64) {
        let price = |per_second: f64| 1e9 * lanes as f64 / per_second;
        let cycle = share
            .max_cpu
            .map_or(0.0, |cores| price(cores * cycles_per_second));
        let byte = share
            .max_bits_per_second
            .map_or(0.0, |bits| price(bits as f64 / 8.0));
        for (cap, price) in self.caps.iter_mut().zip([cycle, byte, byte]) {
            if cap.price != price {
                *cap = Cap { clear_at: 0, price };
            }
        }
        self.is_capped = cycle + byte > 0.0;
        self.scale = (1 << 24) / u64::from(share.weight.max(1));
        self.has_priority = share.has_priority;
        // A burst of full frames should not overdraw a slow cap by much.
        self.largest_burst = ((CREDIT as f64 / (1500.0 * byte)) as usize).clamp(1, QUOTA);
        self.burst = USUAL_BURST.min(self.largest_burst);
    }

    /// Lets a lane that is `lead` ahead take a larger burst now, and wait longer afterwards. Equal
    /// shares would otherwise have a sender overflow a receiver whose packets cost more.
    #[inline]
    pub fn overdraw(&mut self, lead: u64) -> bool {
        let is_allowed = lead <= (OVERDRAFT * self.scale) >> 16;
        if is_allowed {
            self.burst = (4 * self.burst).min(self.largest_burst);
        }
        is_allowed
    }

    /// When the caps next allow a visit, and when they allow taking from the inbox.
    #[inline(always)]
    pub fn allowed_at(&self) -> (u64, u64) {
        let [cycles, received, sent] = &self.caps;
        match self.is_capped {
            true => (cycles.clear_at.max(sent.clear_at), received.clear_at),
            false => (0, 0),
        }
    }

    #[inline(always)]
    pub fn charge(&mut self, cycles: u64, now: u64) {
        self.used += cycles.saturating_mul(self.scale) >> 16;
        if self.is_capped {
            self.caps[0].spend(cycles, now);
        }
    }

    #[inline]
    pub fn charge_wakeups(&mut self, count: u64, now: u64) {
        self.charge(count * WAKEUP, now);
    }

    /// Returns true if a cap now holds the lane back.
    #[inline(always)]
    pub fn settle(&mut self, bill: &Bill, now: u64) -> bool {
        // Anyone can flood a tenant, so refusals take at most three quarters of its share.
        let cycles = bill.cycles + bill.port_cycles;
        self.charge(cycles + bill.refusal_cycles.min(3 * cycles), now);
        if !self.is_capped {
            return false;
        }
        self.caps[1].spend(bill.received_bytes, now);
        self.caps[2].spend(bill.sent_bytes, now);
        self.caps.iter().any(|cap| cap.clear_at > now)
    }

    /// Sizes the next visit to take a slice.
    #[inline(always)]
    pub fn fit_burst(&mut self, bill: &Bill) {
        if bill.cycles > SLICE {
            self.burst = ((bill.items * SLICE / bill.cycles) as usize).clamp(1, self.largest_burst);
        } else if self.is_backlogged && bill.cycles < SLICE / 2 {
            self.burst = (2 * self.burst).min(self.largest_burst);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn account(share: Share) -> Account {
        let mut account = Account::default();
        account.set_share(&share, 1, 2e9);
        account
    }

    #[test]
    fn a_burst_shrinks_to_a_slice_and_grows_back_under_a_backlog() {
        let mut account = account(Share::default());
        let visit = |account: &mut Account, price: u64| {
            let items = account.burst as u64;
            account.fit_burst(&Bill {
                cycles: items * price,
                items,
                ..Bill::default()
            });
            account.burst
        };
        account.is_backlogged = true;
        assert_eq!(visit(&mut account, SLICE / 4), 4);
        assert_eq!(visit(&mut account, 100 * SLICE), 1);
        assert_eq!((0..10).map(|_| visit(&mut account, 10)).last(), Some(QUOTA));
    }

    #[test]
    fn caps_hold_over_a_second_and_idle_time_is_not_saved_up() {
        let cpu = Share {
            max_cpu: Some(0.25),
            ..Share::default()
        };
        let rate = Share {
            max_bits_per_second: Some(80_000_000),
            ..Share::default()
        };
        // A visit takes 10 µs and sends 1,000 bytes.
        let bill = Bill {
            cycles: 20_000,
            sent_bytes: 1000,
            ..Bill::default()
        };
        for (share, expected) in [(cpu, 25_000.0), (rate, 10_000.0)] {
            let (mut account, mut now, mut visits) = (account(share), 60_000_000_000, 0.0);
            while now < 61_000_000_000 {
                account.settle(&bill, now + 10_000);
                (now, visits) = (account.allowed_at().0.max(now + 10_000), visits + 1.0);
            }
            assert!((expected..expected * 1.01).contains(&visits), "{visits}");
        }
    }
}
