//! Stages: the operator's functions that run in other processes, or in VMs.
//!
//! Each trust group of a tenant has a `door`. A process that comes by it is handed the group's
//! `area`; a VM is served as a device, whose arena is an area of its own. The tenant's `crew` says
//! who has which seat.

mod area;
mod crew;
mod door;

pub use self::crew::{Caller, Crew, Membership};
pub use self::door::{Door, MAX_CONNECTIONS};
