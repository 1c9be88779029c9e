//! The config file. `docs/operating.md` describes each key.

mod access;
mod check;
mod observe;
mod port;

use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize};

pub use self::access::Access;
use self::access::{Account, Mode};
pub use self::check::is_name;
pub use self::observe::Observe;
pub use self::port::Port;

pub const DEFAULT_FILE: &str = "/etc/weft/weft.toml";
pub const DEFAULT_RUNTIME_DIR: &str = "/run/weft";
const DEFAULT_MTU: u16 = 1500;

/// A config that has been checked, with its defaults filled in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub runtime_dir: PathBuf,
    socket_owner: Option<Account>,
    socket_group: Option<Account>,
    socket_mode: Option<Mode>,
    pub workers: Option<usize>,
    pub cores: Vec<usize>,
    pub spin_us: u32,
    pub protection_keys: bool,
    pub dpdk_args: Vec<String>,
    pub admission: Admission,
    pub observe: Observe,
    #[serde(rename = "port")]
    pub ports: Vec<Port>,
    #[serde(rename = "tenant")]
    pub tenants: Vec<Tenant>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            runtime_dir: DEFAULT_RUNTIME_DIR.into(),
            socket_owner: None,
            socket_group: None,
            socket_mode: None,
            workers: None,
            cores: Vec::new(),
            spin_us: 50,
            protection_keys: false,
            dpdk_args: Vec::new(),
            admission: Admission::default(),
            observe: Observe::default(),
            ports: Vec::new(),
            tenants: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Admission {
    pub sandbox: bool,
    pub require_certificates: bool,
    pub trusted_keys: Vec<PathBuf>,
    pub revoked_keys: Vec<PathBuf>,
    pub registry: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tenant {
    pub name: String,
    pub port: Option<String>,
    #[serde(deserialize_with = "addresses")]
    pub addresses: Vec<IpNet>,
    #[serde(default)]
    pub gateways: Vec<IpAddr>,
    pub mac: Option<String>,
    #[serde(default)]
    pub device: DeviceKind,
    #[serde(default)]
    pub nameservers: Vec<Ipv4Addr>,
    #[serde(default = "number::<_, 1>")]
    pub lanes: usize,
    #[serde(default = "number::<_, 1>")]
    pub weight: u32,
    #[serde(default = "default_cost")]
    pub max_cost: u64,
    #[serde(default = "number::<_, 256>")]
    pub max_arena_mib: usize,
    #[serde(default = "number::<_, 1000>")]
    pub max_faults: u64,
    #[serde(default)]
    pub unproven: Unproven,
    #[serde(default)]
    pub harden: bool,
    socket_owner: Option<Account>,
    socket_group: Option<Account>,
    socket_mode: Option<Mode>,
}

/// What the tenant's guest is shown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DeviceKind {
    #[default]
    Weft,
    VirtioNet,
}

/// What becomes of a program that cannot be proven.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Unproven {
    #[default]
    Refuse,
    Confine,
    ConfineWrites,
}

fn number<T: TryFrom<u32> + Default, const N: u32>() -> T {
    T::try_from(N).unwrap_or_default()
}

fn addresses<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<IpNet>, D::Error> {
    let parse = |text: String| {
        let advice = "an address with its prefix length, such as \"192.0.2.2/24\"";
        text.parse()
            .map_err(|_| serde::de::Error::custom(format!("{text:?} is not {advice}")))
    };
    Vec::<String>::deserialize(from)?
        .into_iter()
        .map(parse)
        .collect()
}

fn default_cost() -> u64 {
    weft_admission::Policy::default().max_cost
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let text =
            std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let Ok(text) = String::from_utf8(text) else {
            bail!("{} is not text: save it as UTF-8", path.display())
        };
        Self::parse(&text).with_context(|| format!("in {}", path.display()))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let mut config: Self = toml::from_str(text)?;
        config.workers = Some(config.worker_count());
        check::check(&config)?;
        for tenant in &mut config.tenants {
            tenant.mac = tenant
                .mac_address()
                .map(|mac| mac.map(|byte| format!("{byte:02x}")).join(":"));
        }
        Ok(config)
    }

    pub fn worker_count(&self) -> usize {
        self.workers.unwrap_or(self.cores.len().max(1))
    }

    pub fn port_of(&self, tenant: &Tenant) -> Option<usize> {
        self.ports
            .iter()
            .position(|port| Some(&port.name) == tenant.port.as_ref())
    }

    pub fn mtu_of(&self, tenant: &Tenant) -> u16 {
        self.port_of(tenant)
            .map_or(DEFAULT_MTU, |port| self.ports[port].mtu)
    }

    /// The place of the tenant with this name.
    pub fn find(&self, name: &str) -> Result<usize> {
        let names = || self.tenants.iter().map(|tenant| tenant.name.as_str());
        names().position(|other| other == name).with_context(|| {
            let some: Vec<_> = names().take(8).collect();
            format!("there is no tenant {name:?}: add a [[tenant]], or use one such as {some:?}")
        })
    }

    pub fn access_of(&self, tenant: &Tenant) -> Access {
        Access {
            owner: tenant.socket_owner.clone().or(self.socket_owner.clone()),
            group: tenant.socket_group.clone().or(self.socket_group.clone()),
            mode: tenant.socket_mode.or(self.socket_mode),
        }
    }

    pub fn socket_of(&self, tenant: &Tenant) -> PathBuf {
        self.runtime_dir.join(format!("{}.sock", tenant.name))
    }
}

impl Tenant {
    /// Nothing if `mac` is not one. The default follows from the first address, so that it stays
    /// the same when the tenant restarts or moves to another host.
    pub fn mac_address(&self) -> Option<[u8; 6]> {
        let Some(text) = &self.mac else {
            let [a, b, c, d, e, ..] =
                weft_admission::digest(self.addresses.first()?.addr().to_string().as_bytes());
            return Some([0x02, a, b, c, d, e]);
        };
        let bytes = text.split(':').map(|part| {
            hex::decode(part)
                .ok()
                .filter(|byte| byte.len() == 1)
                .map(|byte| byte[0])
        });
        bytes.collect::<Option<Vec<u8>>>()?.try_into().ok()
    }
}
