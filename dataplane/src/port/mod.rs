//! Ports, and the networks on them.
//!
//! `devices` opens them with DPDK or AF_XDP, and gives each worker a `queue`. `entrance` takes a
//! frame's tag and tunnel off and finds its lane, and `exit` puts them on.

mod devices;
mod entrance;
mod exit;
mod queue;
mod settings;
pub mod train;
pub mod vlan;
pub mod vxlan;
mod xdp;

use std::os::fd::BorrowedFd;

use weft_abi::Counters;

pub use self::devices::Devices;
use self::queue::Queue;
pub use self::settings::{Driver, NetworkId, PortSettings, TunnelSettings};
pub use self::vxlan::Overlay;
use crate::fabric::Fabric;

/// One worker's view of a port.
pub struct Port {
    way: Way,
    /// The most bytes in a frame, with its tag.
    longest: usize,
    /// The device finishes checksums.
    has_offloads: bool,
}

enum Way {
    Own(Box<Queue>),
    /// The port has too few queues, so this other worker sends for us.
    Through(usize),
}

impl Port {
    #[inline(always)]
    fn queue(&self) -> Option<&Queue> {
        match &self.way {
            Way::Own(queue) => Some(queue),
            Way::Through(_) => None,
        }
    }

    /// What becomes readable when a frame arrives.
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.queue().map(Queue::descriptors).unwrap_or_default()
    }
}

impl Fabric {
    /// True if one of this worker's ports cannot wake it.
    pub fn must_poll_ports(&self) -> bool {
        (self.ports.iter().filter_map(Port::queue)).any(Queue::needs_polling)
    }

    pub fn port_counters(&self, port: usize) -> Counters {
        let queue = self.ports.get(port).and_then(Port::queue);
        queue.map(Queue::all_counters).unwrap_or_default()
    }
}
