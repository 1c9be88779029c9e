//! What a dataplane is started with. The backend has checked it.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

use crate::keys::Rights;

#[derive(Clone, Debug)]
pub struct Settings {
    /// For each worker, the core to pin it to.
    pub workers: Vec<Option<usize>>,
    /// How long an idle worker polls before it sleeps.
    pub spin: Duration,
    pub dpdk_arguments: Vec<String>,
    pub ports: Vec<PortSettings>,
    pub tenants: Vec<TenantSettings>,
}

#[derive(Clone, Debug)]
pub struct PortSettings {
    pub name: String,
    /// A DPDK device string.
    pub device: String,
    pub mtu: u16,
}

#[derive(Clone, Debug)]
pub struct TenantSettings {
    /// Tenants without a port reach only one another.
    pub port: Option<usize>,
    pub mac: [u8; 6],
    pub mtu: u16,
    pub addresses: Vec<IpNet>,
    pub gateways: Vec<IpAddr>,
    /// At least one, and at most one for each worker.
    pub lanes: usize,
    pub weight: u32,
    /// What one run of a confined program may spend.
    pub fuel: u64,
    /// This many faults in a second quarantine the tenant. Zero means never.
    pub max_faults: u64,
    /// With protection keys, what opens the tenant's arena.
    pub rights: Option<Rights>,
}
