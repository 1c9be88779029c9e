//! What ports and networks are set up with. The backend has checked it.

use std::net::IpAddr;

use ipnet::IpNet;

#[derive(Clone, Debug, Default)]
pub struct PortSettings {
    pub name: String,
    pub driver: Driver,
    /// A DPDK device string, or one of Linux's interfaces.
    pub device: String,
    pub mtu: u16,
    /// Whether to use checksum and segmentation offloads. Otherwise that depends on the driver.
    pub offloads: Option<bool>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Driver {
    #[default]
    Dpdk,
    AfXdp,
}

/// A network, by what marks its frames. Each has addresses of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct NetworkId {
    pub port: u16,
    /// Zero for untagged frames.
    pub vlan: u16,
    /// Zero unless the network is a tunnel, across that VLAN.
    pub vni: u32,
}

impl NetworkId {
    /// The network that carries a tunnel. For any other, itself.
    #[inline(always)]
    pub fn underlay(self) -> Self {
        Self { vni: 0, ..self }
    }

    #[inline(always)]
    pub fn number(self) -> u64 {
        u64::from(self.port) | u64::from(self.vlan) << 16 | u64::from(self.vni) << 32
    }
}

#[derive(Clone, Debug)]
pub struct TunnelSettings {
    pub network: NetworkId,
    /// This host's endpoint, which tunnels may share.
    pub address: IpNet,
    pub mac: [u8; 6],
    pub gateway: Option<IpAddr>,
    pub peers: Vec<IpAddr>,
}
