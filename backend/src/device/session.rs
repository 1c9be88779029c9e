//! Answers control requests, and holds what a guest has set up since its hello.

use std::sync::Arc;

use weft_abi::control::{
    self, Admitted, Claim, Hello, MAX_CLAIMS, MapInfo, Operation, Piece, Placement, QueueSetup,
    Slot, Status, Welcome,
};
use weft_abi::handler::is_provider_protocol;
use weft_abi::queue::{MAX_CAPACITY, MAX_QUEUES, MIN_CAPACITY};
use weft_abi::{Counters, DEVICE_VERSION, HANDLER_VERSION, MAX_SLOTS, Plain};
use weft_dataplane::{Bells, Claims};
use weft_runtime::queue::QueueError;

use super::chains::Chains;
use super::memory::{Arena, Table};
use crate::compiler::{Built, Times};
use crate::host::{Loaded, Tenant};
use crate::stage::Membership;

/// A reply's body, or its status and message.
pub type Answer = Result<Vec<u8>, (Status, String)>;

#[derive(Default)]
pub struct Session {
    /// The clock that the driver gave, once it has said hello.
    clock: Option<u64>,
    arena: Option<Arena>,
    admitted: [Option<Arc<Built>>; MAX_SLOTS],
    pub attached: [Option<Loaded>; MAX_SLOTS],
    pub chains: Chains,
    claims: Claims,
    pub is_started: bool,
    /// Set while a stage's VM has a seat.
    pub membership: Option<Membership>,
}

fn invalid(message: impl Into<String>) -> (Status, String) {
    (Status::Invalid, message.into())
}

fn malformed<T>(body: &[u8]) -> (Status, String) {
    let name = std::any::type_name::<T>()
        .rsplit(':')
        .next()
        .unwrap_or_default();
    (
        Status::Malformed,
        format!(
            "the request has {} bytes where a {name} of {} belongs",
            body.len(),
            size_of::<T>()
        ),
    )
}

fn exactly<T: Plain>(body: &[u8]) -> Result<T, (Status, String)> {
    T::read(body, 0)
        .filter(|_| body.len() == size_of::<T>())
        .ok_or_else(|| malformed::<T>(body))
}

fn list<T: Plain>(body: &[u8]) -> Result<Vec<T>, (Status, String)> {
    body.chunks(size_of::<T>()).map(exactly).collect()
}

fn slot_number(slot: u32) -> Result<usize, (Status, String)> {
    Some(slot as usize)
        .filter(|&slot| slot < MAX_SLOTS)
        .ok_or_else(|| {
            invalid(format!(
                "there is no slot {slot}: use 0 to {}",
                MAX_SLOTS - 1
            ))
        })
}

/// The slot that a body starts with, and the rest of it.
pub fn slot(body: &[u8]) -> Result<(usize, &[u8]), (Status, String)> {
    match Slot::read(body, 0).ok_or_else(|| malformed::<Slot>(body))? {
        Slot { slot, reserved: 0 } => Ok((slot_number(slot)?, &body[size_of::<Slot>()..])),
        _ => Err((Status::Unsupported, "a reserved field is not zero".into())),
    }
}

impl Session {
    /// Forgets the guest. When this returns, no worker touches its memory.
    ///
    /// Tracing handlers' stores would slow every one, so all of the arena counts as dirty.
    pub fn reset(&mut self, tenant: &Tenant, table: &Table) {
        self.membership = None;
        if let Some(arena) = &self.arena {
            tenant.lanes.reset(None);
            for piece in &arena.pieces {
                table.mark_dirty(piece.address, piece.length);
            }
        }
        *self = Self::default();
    }

    pub fn is_greeted(&self) -> bool {
        self.clock.is_some()
    }

    pub fn has_lost_memory(&self, table: &Table) -> bool {
        self.arena
            .as_ref()
            .is_some_and(|arena| !table.still_holds(arena))
    }

    /// Answers any request but the two that admit a program, which take time.
    pub fn answer(
        &mut self,
        tenant: &Tenant,
        table: &Table,
        operation: Operation,
        body: &[u8],
        bells: impl FnOnce() -> Option<Bells>,
    ) -> Answer {
        match operation {
            Operation::Hello => return self.hello(tenant, table, exactly(body)?),
            Operation::Counters => {
                let counters: Counters = tenant.lanes.counters().into_iter().sum();
                return Ok(counters
                    .iter()
                    .flat_map(|(_, value)| value.to_le_bytes())
                    .collect());
            }
            Operation::Printk => return Ok(crate::observe::printk::for_guest(tenant)),
            Operation::Arena => self.set_arena(tenant, table, list(body)?),
            Operation::Attach => {
                slot(body).and_then(|(slot, rest)| self.attach(tenant, slot, &list(rest)?))
            }
            Operation::Detach => self.detach(tenant, slot(exactly::<Slot>(body)?.as_bytes())?.0),
            Operation::Queue => self.set_queue(tenant, exactly(body)?),
            Operation::Claim => self.claim(tenant, exactly(body)?),
            Operation::Release => self.release(tenant, exactly(body)?),
            Operation::Chain => self.set_chain(tenant, body),
            Operation::Join => return self.join(tenant, body, bells()),
            Operation::Start => self.start(tenant, bells()),
            _ => Err((
                Status::Unsupported,
                format!("{operation:?} is not supported"),
            )),
        }
        .map(|()| Vec::new())
    }

    fn hello(&mut self, tenant: &Tenant, table: &Table, hello: Hello) -> Answer {
        if !(hello.oldest..=hello.newest).contains(&DEVICE_VERSION) {
            let message = format!(
                "the driver speaks versions {} to {}, and the device {DEVICE_VERSION}: upgrade \
                 the older",
                hello.oldest, hello.newest
            );
            return Err((Status::Unsupported, message));
        }
        self.reset(tenant, table);
        self.clock = Some(hello.clock);
        let config = &tenant.config;
        let mut welcome = Welcome {
            version: DEVICE_VERSION,
            handler_version: HANDLER_VERSION,
            lanes: config.lanes as u32,
            mtu: tenant.mtu.into(),
            address_count: config.addresses.len() as u32,
            max_cost: config.max_cost,
            max_arena: (config.max_arena_mib as u64) << 20,
            mac: config.mac_address().unwrap_or_default(),
            ..Welcome::default()
        };
        for (index, net) in config.addresses.iter().enumerate() {
            (welcome.addresses[index], welcome.prefix_lengths[index]) =
                (net.addr().into(), net.prefix_len());
        }
        Ok(welcome.as_bytes().to_vec())
    }

    fn set_arena(
        &mut self,
        tenant: &Tenant,
        table: &Table,
        pieces: Vec<Piece>,
    ) -> Result<(), (Status, String)> {
        if self.arena.is_some() {
            return Err(invalid(
                "the arena is already registered: say hello again to change it",
            ));
        }
        let arena = self
            .arena
            .insert(table.map_arena(pieces, tenant).map_err(invalid)?);
        tenant.lanes.reset(Some(&arena.memory));
        Ok(())
    }

    fn arena(&self) -> Result<&Arena, (Status, String)> {
        self.arena
            .as_ref()
            .ok_or_else(|| invalid("there is no arena: register it first"))
    }

    /// Keeps a program for the `Attach` that follows, and describes it.
    pub fn admitted(&mut self, slot: usize, built: Arc<Built>, times: Times) -> Vec<u8> {
        let summary = &self.admitted[slot].insert(built).summary;
        let flag = |flag, is_set: bool| if is_set { flag } else { 0 };
        let [verify_micros, compile_micros] = times.map(|time| time.as_micros() as u32);
        let admitted = Admitted {
            digest: summary.digest,
            cost: summary.cost.unwrap_or(0),
            instructions: summary.instructions,
            map_count: summary.maps.len() as u32,
            verify_micros,
            compile_micros,
            flags: flag(control::FUNCTION, summary.is_function)
                | flag(control::CONFINED, summary.cost.is_none()),
            reserved: 0,
        };
        let mut reply = admitted.as_bytes().to_vec();
        for map in &summary.maps {
            let mut info = MapInfo {
                shape: map.shape,
                flags: flag(control::PINNED, map.pinned),
                ..MapInfo::default()
            };
            info.name
                .iter_mut()
                .zip(map.name.bytes())
                .for_each(|(to, from)| *to = from);
            reply.extend(info.as_bytes());
        }
        reply
    }

    fn attach(
        &mut self,
        tenant: &Tenant,
        slot: usize,
        placements: &[Placement],
    ) -> Result<(), (Status, String)> {
        let arena = &self.arena()?.memory;
        let built = self.admitted[slot].clone().ok_or_else(|| {
            invalid(format!(
                "no program was admitted to slot {slot}: admit one first"
            ))
        })?;
        let summary = &built.summary;
        if self.attached[slot]
            .as_ref()
            .is_some_and(|old| old.built.summary.is_function != summary.is_function)
        {
            return Err(invalid(
                "a protocol and a function cannot replace each other: use another slot, or detach \
                 first",
            ));
        }
        if placements.len() != summary.maps.len() {
            return Err(invalid(format!(
                "the program has {} maps, and {} were placed",
                summary.maps.len(),
                placements.len()
            )));
        }
        let mut maps = Vec::new();
        for (map, &Placement { offset, flags }) in summary.maps.iter().zip(placements) {
            let length =
                map.shape.bytes() as usize * map.shape.copies(tenant.config.lanes as u32) as usize;
            let is_sound = u64::from(offset).is_multiple_of(weft_abi::map::ALIGN)
                && flags & !control::FRESH == 0;
            let misplaced = || {
                invalid(format!(
                    "map `{}` cannot lie at offset {offset}: it needs {length} bytes of the \
                     arena, at a multiple of 64",
                    map.name
                ))
            };
            maps.push(
                arena
                    .range(offset as usize, length)
                    .filter(|_| is_sound)
                    .ok_or_else(misplaced)?,
            );
        }
        let loaded = Loaded {
            built: built.clone(),
            maps,
        };
        let mut attached = self.attached.clone();
        attached[slot] = Some(loaded.clone());
        super::limits::check_programs(&tenant.live(), &attached)?;
        for (index, _) in placements
            .iter()
            .enumerate()
            .filter(|(_, placement)| placement.flags == control::FRESH)
        {
            loaded
                .copies(index)
                .for_each(|copy| copy.initialise(&summary.maps[index].initial, fastrand::u64(..)));
        }
        match summary.is_function {
            true => self.chains.enforce(tenant, &attached, self.is_started),
            false => tenant.lanes.attach(slot, &built.code, &loaded.maps),
        }
        .ok_or_else(|| invalid("the maps do not fit"))?;
        self.attached = attached;
        Ok(())
    }

    fn detach(&mut self, tenant: &Tenant, slot: usize) -> Result<(), (Status, String)> {
        self.arena()?;
        self.claims.retain(|claim| claim.slot as usize != slot);
        tenant.lanes.set_claims(&self.claims);
        tenant.lanes.detach(slot);
        (self.attached[slot], self.admitted[slot]) = (None, None);
        self.chains.enforce(tenant, &self.attached, self.is_started);
        Ok(())
    }

    fn set_chain(&mut self, tenant: &Tenant, body: &[u8]) -> Result<(), (Status, String)> {
        self.arena()?;
        self.chains.edit(body)?;
        self.chains.enforce(tenant, &self.attached, self.is_started);
        Ok(())
    }

    fn join(&mut self, tenant: &Tenant, body: &[u8], bells: Option<Bells>) -> Answer {
        let caller = tenant.caller.as_ref().ok_or_else(|| {
            invalid("this device is a tenant's: give a stage's VM the socket TENANT@GROUP.sock")
        })?;
        let bells = bells.ok_or_else(|| invalid("the event ring has no kick"))?;
        self.membership = None;
        let membership = caller.join_in(&self.arena()?.memory, body, bells)?;
        let seating = self.membership.insert(membership).seat.seating;
        Ok(seating.as_bytes().to_vec())
    }

    fn check_protocol(&self, slot: u32) -> Result<(), (Status, String)> {
        match &self.attached[slot_number(slot)?] {
            Some(loaded) if !loaded.built.summary.is_function => Ok(()),
            _ => Err(invalid(format!(
                "slot {slot} holds no protocol: attach one first"
            ))),
        }
    }

    fn set_queue(&self, tenant: &Tenant, setup: QueueSetup) -> Result<(), (Status, String)> {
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

    fn claim(&mut self, tenant: &Tenant, claim: Claim) -> Result<(), (Status, String)> {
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

    fn release(&mut self, tenant: &Tenant, claim: Claim) -> Result<(), (Status, String)> {
        if !self.claims.all().contains(&claim) {
            return Err(invalid(
                "there is no such claim: release it exactly as it was made",
            ));
        }
        self.claims.retain(|other| *other != claim);
        tenant.lanes.set_claims(&self.claims);
        Ok(())
    }

    fn start(&mut self, tenant: &Tenant, bells: Option<Bells>) -> Result<(), (Status, String)> {
        self.arena()?;
        if !self.is_started {
            let started =
                bells.and_then(|bells| tenant.lanes.start(bells, self.clock.unwrap_or(0)).ok());
            started.ok_or_else(|| invalid("the workers cannot watch the event ring's kick"))?;
            tenant.log.log(log::Level::Info, "the guest has started");
            if self
                .chains
                .wirings
                .iter()
                .any(|wiring| wiring.steps.len() > 1)
            {
                self.chains.enforce(tenant, &self.attached, true);
            }
        }
        self.is_started = true;
        Ok(())
    }
}
