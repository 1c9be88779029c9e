//! An ordinary virtio-net device. The workers serve its rings themselves.

use std::sync::Arc;

use log::Level;
use vhost::vhost_user::VhostUserProtocolFeatures;
use weft_dataplane::{Lease, NicSetup};

use super::setup::{Device, Offer, Setup, VERSION_1};
use crate::host::Tenant;
use crate::lock;

/// The guest may leave checksums unfinished; and so may the device.
const CHECKSUM: u64 = 1 << 0;
const GUEST_CHECKSUM: u64 = 1 << 1;
/// Without it, Linux offers buffers for an MTU of 1,500 only.
const MERGED_BUFFERS: u64 = 1 << 15;
/// The hypervisor serves that queue itself.
const CONTROL_QUEUE: u64 = 1 << 17;
const MANY_QUEUES: u64 = 1 << 22;
/// QEMU takes the number for pairs of rings, and Cloud Hypervisor for rings.
const QUEUES: usize = 32;

pub struct Net<'t> {
    tenant: &'t Tenant,
    lease: Option<Arc<Lease>>,
}

impl<'t> Net<'t> {
    pub fn new(tenant: &'t Tenant) -> Self {
        let config = &tenant.config;
        let lease = Lease::new(
            &config.addresses,
            &config.gateways,
            &config.nameservers,
            tenant.mtu,
        );
        Self {
            tenant,
            lease: lease.map(Arc::new),
        }
    }
}

impl Device for Net<'_> {
    /// With no dirty log on offer, hypervisors refuse to migrate the guest.
    fn offer(&self) -> Offer {
        let is_jumbo = self.tenant.mtu > 1500;
        let jumbo = if is_jumbo { MERGED_BUFFERS } else { 0 };
        Offer {
            features: CHECKSUM | GUEST_CHECKSUM | CONTROL_QUEUE | MANY_QUEUES | jumbo,
            protocol_features: VhostUserProtocolFeatures::empty(),
            queues: QUEUES as u64,
            rings: 2 * QUEUES,
            ring_size: 1 << 15,
        }
    }

    fn update(&self, setup: &Setup) {
        let tenant = self.tenant;
        let every_other = |first| -> Vec<_> {
            let rings = (first..setup.rings.len()).step_by(2);
            rings.map(|ring| setup.live(ring).cloned()).collect()
        };
        let (receive, transmit) = (every_other(0), every_other(1));
        let runs = receive.iter().chain(&transmit).any(Option::is_some);
        let ran = std::mem::replace(&mut lock(&tenant.guest).is_started, runs);
        if !runs {
            if ran {
                tenant.lanes.reset(None);
            }
            return;
        }
        let ram = setup.table.ram();
        match (ran, ram.0.is_empty()) {
            (false, true) => tenant.log.log(Level::Warn, super::memory::NOT_IN_RAM),
            (false, false) => tenant.log.log(Level::Info, "the guest has started"),
            _ => {}
        }
        tenant.lanes.set_nic(&NicSetup {
            ram,
            receive,
            transmit,
            lease: self.lease.clone(),
            is_legacy: setup.features & VERSION_1 == 0,
            takes_unfinished_checksums: setup.features & GUEST_CHECKSUM != 0,
            merges_buffers: setup.features & MERGED_BUFFERS != 0,
        });
    }
}
