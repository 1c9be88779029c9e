//! Says which tenant has an address, and where its lanes are.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use weft_abi::Address;
use weft_runtime::Frame;

use crate::settings::TenantSettings;

/// A lane's worker, and its place among that worker's lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneId {
    pub worker: usize,
    pub index: usize,
}

#[derive(Debug)]
pub struct Member {
    pub mac: [u8; 6],
    pub lanes: Vec<LaneId>,
    /// How many of the lanes take packets. None does while nothing runs for the tenant here.
    serving: AtomicUsize,
}

#[derive(Debug)]
pub struct Switch {
    pub members: Vec<Member>,
    /// Each port is a network of its own.
    owners: HashMap<(Option<usize>, Address), usize>,
}

impl Switch {
    /// Deals the tenants' lanes out to the workers in turn.
    pub fn new(tenants: &[TenantSettings], workers: usize) -> Self {
        let mut places = (0..).map(|number| LaneId {
            worker: number % workers,
            index: number / workers,
        });
        let member = |tenant: &TenantSettings| Member {
            mac: tenant.mac,
            lanes: places.by_ref().take(tenant.lanes).collect(),
            serving: AtomicUsize::new(0),
        };
        let owners = tenants.iter().enumerate().flat_map(|(index, tenant)| {
            tenant
                .addresses
                .iter()
                .map(move |net| ((tenant.port, net.addr().into()), index))
        });
        Self {
            members: tenants.iter().map(member).collect(),
            owners: owners.collect(),
        }
    }

    #[inline]
    pub fn owner(&self, port: Option<usize>, address: Address) -> Option<&Member> {
        self.members.get(self.owner_index(port, address)?)
    }

    #[inline]
    pub fn owner_index(&self, port: Option<usize>, address: Address) -> Option<usize> {
        self.owners.get(&(port, address)).copied()
    }
}

impl Member {
    pub fn set_serving(&self, lanes: usize) {
        self.serving.store(lanes.min(self.lanes.len()), Relaxed);
    }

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
