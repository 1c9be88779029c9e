//! A tenant that keeps its worker busy, without a thread of its own.

use weft_guest_driver::{Device, Program, Source};

use crate::{UdpTenant, programs};

/// The payload that `steps.c` works on: an order, and room for marks.
pub const PAYLOAD: &[u8] = b".........";

/// It sends datagrams to itself, and its function works on them and bounces them for ever.
pub struct Hog {
    pub tenant: UdpTenant,
    function: Program,
    own: String,
}

impl Hog {
    /// Each packet costs so many `rounds` of a short loop.
    pub fn new(device: Device, rounds: u32) -> Self {
        let own = format!("{}:1", device.info().addresses[0].0);
        let (mut tenant, object) = (
            UdpTenant::new(device, 1),
            programs::compile("steps", &format!("-DWORK={rounds}")),
        );
        let function = tenant.udp.device().load(Source::Object(&object.bytes));
        Self {
            function: function.expect("the function loads"),
            tenant,
            own,
        }
    }

    fn tally(&mut self) -> weft_guest_driver::Shared<'_> {
        let map = self.tenant.udp.device().map(self.function, "tallies", 0);
        map.ok()
            .and_then(|map| map.get(&[0; 4]))
            .expect("it has a tally")
    }

    pub fn start(&mut self, packets: usize) {
        self.tally().write(8, &0_u64);
        (0..packets).for_each(|_| self.tenant.send(&self.own, PAYLOAD));
    }

    /// Its packets are dropped when they next come round.
    pub fn stop(&mut self) {
        self.tally().write(8, &1_u64);
    }

    /// How many packets its function has seen.
    pub fn progress(&mut self) -> u64 {
        self.tally().read(0).unwrap_or(0)
    }
}
