//! How much of the backend's one address space a guest can take.
//!
//! A tenant has one connection, so the limits of a connection are its own. A trust group has many,
//! which share a [`Budget`].

use std::io;
use std::sync::{Arc, Mutex};

use weft_abi::control::MAX_PIECES;
use weft_dataplane::MAX_ARENA;

use crate::host::Tenant;
use crate::lock;

/// The most memory regions that a guest can have.
pub const MAX_REGIONS: usize = 32;
/// Three memory tables, logs included: the old, the new, and that of a request which is being
/// compiled.
pub const TABLE_MAPPINGS: usize = 3 * (MAX_REGIONS + 1);
/// The most mappings of guest memory for one tenant, and for one trust group.
pub const TENANT_MAPPINGS: usize = TABLE_MAPPINGS + MAX_PIECES;
pub const GROUP_MAPPINGS: usize = 1024;
const GROUP_MEMORY: u64 = 1 << 40;

#[derive(Clone, Copy, Default)]
struct Amount {
    mappings: usize,
    memory: u64,
    /// Counted apart, since the backend faults an arena's pages in.
    arenas: usize,
}

/// What a trust group's VMs have mapped between them.
#[derive(Default)]
pub struct Budget(Mutex<Amount>);

/// A part of a group's budget, until it is dropped. A tenant's is empty.
pub struct Charge(Option<(Arc<Budget>, Amount)>);

impl Charge {
    /// For a memory region, or a dirty log.
    pub fn for_mapping(tenant: &Tenant, bytes: u64) -> io::Result<Self> {
        let amount = Amount {
            mappings: 1,
            memory: bytes,
            arenas: 0,
        };
        Self::take(tenant, amount)
    }

    pub fn for_arena(tenant: &Tenant, pieces: usize, bytes: usize) -> io::Result<Self> {
        let amount = Amount {
            mappings: pieces,
            memory: 0,
            arenas: bytes,
        };
        Self::take(tenant, amount)
    }

    fn take(tenant: &Tenant, amount: Amount) -> io::Result<Self> {
        let Some(caller) = &tenant.caller else {
            return Ok(Self(None));
        };
        let mut used = lock(&caller.budget.0);
        let excess = if amount.mappings > GROUP_MAPPINGS - used.mappings {
            format!("{GROUP_MAPPINGS} memory regions and pieces of arenas")
        } else if amount.memory > GROUP_MEMORY - used.memory {
            format!("{} TiB of memory", GROUP_MEMORY >> 40)
        } else if amount.arenas > MAX_ARENA - used.arenas {
            format!("{} GiB of arenas", MAX_ARENA >> 30)
        } else {
            used.mappings += amount.mappings;
            used.memory += amount.memory;
            used.arenas += amount.arenas;
            return Ok(Self(Some((caller.budget.clone(), amount))));
        };
        Err(io::Error::other(format!(
            "the VMs of the group `{}` would have more than {excess} in all: make them smaller, \
             or split the group",
            caller.group
        )))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if let Some((budget, amount)) = &self.0 {
            let mut used = lock(&budget.0);
            used.mappings -= amount.mappings;
            used.memory -= amount.memory;
            used.arenas -= amount.arenas;
        }
    }
}
