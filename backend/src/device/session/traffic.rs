//! The queues and the claims that bring a guest's protocols their work.

use weft_abi::control::{self, Claim, MAX_CLAIMS, QueueSetup};
use weft_abi::handler::is_provider_protocol;
use weft_abi::queue::{MAX_CAPACITY, MAX_QUEUES, MIN_CAPACITY};
use weft_runtime::queue::QueueError;

use super::Session;
use crate::device::request::{Failure, invalid, slot_number};
use crate::host::Tenant;

impl Session {
    fn check_protocol(&self, slot: u32) -> Result<(), Failure> {
        match &self.attached[slot_number(slot)?] {
            Some(loaded) if !loaded.built.summary.is_function => Ok(()),
            _ => Err(invalid(format!(
                "slot {slot} holds no protocol: attach one first"
            ))),
        }
    }

    pub(super) fn set_queue(&self, tenant: &Tenant, setup: QueueSetup) -> Result<(), Failure> {
        self.arena()?;
        let QueueSetup {
            lane,
            direction,
            index,
            offset,
            capacity,
            ..
        } = setup;
        if lane as usize >= tenant.config.lanes
            || index as usize >= MAX_QUEUES
            || direction > control::OUTBOUND
        {
            let lanes = tenant.config.lanes;
            return Err(invalid(format!(
                "there is no queue {index} of lane {lane} in direction {direction}: there are \
                 {lanes} lanes, with {MAX_QUEUES} queues each way"
            )));
        }
        if direction == control::OUTBOUND && capacity > 0 && setup.slot != control::RAW_SLOT {
            self.check_protocol(setup.slot)?;
        }
        tenant.lanes.set_queue(setup).map_err(|error| match error {
            QueueError::Corrupt => invalid(format!(
                "the queue at offset {offset} holds an impossible position or length: zero it \
                 first"
            )),
            _ => invalid(format!(
                "a queue of capacity {capacity} cannot lie at offset {offset}: both must be \
                 multiples of 64, the capacity {MIN_CAPACITY} to {MAX_CAPACITY}, and all of it \
                 inside the arena"
            )),
        })
    }

    pub(super) fn claim(&mut self, tenant: &Tenant, claim: Claim) -> Result<(), Failure> {
        self.check_protocol(claim.slot)?;
        if u8::try_from(claim.protocol)
            .ok()
            .is_none_or(is_provider_protocol)
        {
            return Err(invalid(format!(
                "IP protocol {} cannot be claimed: ICMP and IPv6's extension headers are the \
                 host's",
                claim.protocol
            )));
        }
        if claim.first_port > claim.last_port {
            return Err(invalid("the claim's first port is above its last"));
        }
        if self.claims.all().len() == MAX_CLAIMS {
            return Err(invalid(format!(
                "the tenant already holds {MAX_CLAIMS} claims: release some, or claim ranges"
            )));
        }
        self.claims.add(claim).map_err(
            |Claim {
                 slot,
                 protocol,
                 first_port,
                 last_port,
             }| {
                invalid(format!(
                    "ports {first_port} to {last_port} of protocol {protocol} are already \
                     claimed, by slot {slot}"
                ))
            },
        )?;
        tenant.lanes.set_claims(&self.claims);
        Ok(())
    }

    pub(super) fn release(&mut self, tenant: &Tenant, claim: Claim) -> Result<(), Failure> {
        if !self.claims.all().contains(&claim) {
            return Err(invalid(
                "there is no such claim: release it exactly as it was made",
            ));
        }
        self.claims.retain(|other| *other != claim);
        tenant.lanes.set_claims(&self.claims);
        Ok(())
    }
}
