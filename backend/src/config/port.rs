//! The config's ports.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::check::{is_name, within};
use super::{DEFAULT_MTU, number};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Port {
    pub name: String,
    pub dpdk: Option<String>,
    pub af_xdp: Option<String>,
    #[serde(default = "number::<_, { DEFAULT_MTU as u32 }>")]
    pub mtu: u16,
}

impl Port {
    /// The DPDK device string. `index` is the port's place in the config.
    pub fn device(&self, index: usize) -> String {
        match &self.af_xdp {
            Some(interface) => format!("net_af_xdp_weft{index},iface={interface}"),
            None => self.dpdk.clone().unwrap_or_default(),
        }
    }
}

pub fn check_port(port: &Port) -> Result<()> {
    within("mtu", port.mtu, 1280..=2000)?;
    match (&port.dpdk, &port.af_xdp) {
        (Some(device), None) => ensure!(
            !device.is_empty() && !device.contains(char::is_control),
            "`dpdk` is not a device string: write, for example, \"net_af_packet0,iface=eth1\""
        ),
        (None, Some(interface)) => ensure!(
            is_name(interface),
            "`af_xdp` is not an interface's name: write, for example, \"eth1\""
        ),
        _ => bail!("set either `dpdk` or `af_xdp`, and not both"),
    }
    Ok(())
}
