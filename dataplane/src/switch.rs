//! Says which tenant has an address, and where its lanes are. A change makes a new switch.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use weft_abi::Address;
use weft_runtime::Frame;

use crate::inbox::Side;
use crate::settings::{Settings, TenantSettings};

/// A lane's worker, and its number among all lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneId {
    pub worker: usize,
    pub index: usize,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub mac: [u8; 6],
    pub lanes: Vec<LaneId>,
    /// How many of the lanes take packets. None does while nothing runs for the tenant here.
    pub serving: Arc<AtomicUsize>,
}

/// Where a port's frames go if they are for no tenant.
#[derive(Clone, Debug)]
pub struct WireEnd {
    pub member: Member,
    pub side: Side,
    /// No tenant is on the port.
    pub has_whole_port: bool,
}

#[derive(Debug, Default)]
pub struct Switch {
    /// In the order of the settings.
    pub members: Vec<Member>,
    /// Each port is a network of its own.
    owners: HashMap<(Option<usize>, Address), usize>,
    /// By port.
    wires: Vec<Option<WireEnd>>,
}

impl Switch {
    pub fn new(settings: &Settings, member: impl Fn(&TenantSettings) -> Member) -> Self {
        let mut new = Self {
            members: settings.tenants.iter().map(member).collect(),
            owners: HashMap::default(),
            wires: vec![None; settings.ports.len()],
        };
        for (index, tenant) in settings.tenants.iter().enumerate() {
            let own = tenant.addresses.iter().map(|net| net.addr());
            for address in own.chain(tenant.extra_addresses.iter().copied()) {
                new.owners.insert((tenant.port, address.into()), index);
            }
            // A wire with one port gets its frames from the outside.
            for (&port, side) in tenant
                .wire
                .iter()
                .flat_map(|ports| ports.iter().zip(Side::BOTH))
            {
                new.wires[port].get_or_insert_with(|| WireEnd {
                    member: new.members[index].clone(),
                    side,
                    has_whole_port: settings
                        .tenants
                        .iter()
                        .all(|other| other.port != Some(port)),
                });
            }
        }
        new
    }

    #[inline]
    pub fn owner(&self, port: Option<usize>, address: Address) -> Option<&Member> {
        self.members.get(self.owner_index(port, address)?)
    }

    #[inline]
    pub fn owner_index(&self, port: Option<usize>, address: Address) -> Option<usize> {
        self.owners.get(&(port, address)).copied()
    }

    #[inline]
    pub fn wire(&self, port: usize) -> Option<&WireEnd> {
        self.wires.get(port)?.as_ref()
    }
}

impl WireEnd {
    #[inline]
    pub fn lane_on(&self, worker: usize) -> Option<usize> {
        let lane = self.member.lanes.iter().find(|lane| lane.worker == worker);
        lane.map(|lane| lane.index)
    }
}

impl Member {
    #[inline(always)]
    pub fn is_away(&self) -> bool {
        self.serving.load(Relaxed) == 0
    }

    #[inline(always)]
    pub fn lane_for(&self, frame: &Frame) -> LaneId {
        match self.lanes[..] {
            [only] => only,
            _ => {
                let serving = self.serving.load(Relaxed) as u32;
                self.lanes[frame.flow().map_or(0, |(_, flow)| flow.lane(serving)) as usize]
            }
        }
    }
}
