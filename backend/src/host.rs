//! One running backend: its workers, its tenants and the threads that serve them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use log::Level;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use weft_abi::Counter;
use weft_dataplane::{Dataplane, Keys, Memory, PortSettings, Settings, TenantSettings, Window};
use weft_runtime::map::Map;

use crate::compiler::{Asker, Built, Compiler, Source};
use crate::config::{self, Access, Config};
use crate::endpoint::{Endpoint, Endpoints};
use crate::registry::Registry;
use crate::sockets::Sockets;
use crate::throttle::Throttle;
use crate::{Provider, certificate, device, operator};

/// How often news from the workers is taken, and the registry looked at.
const PAUSE: Duration = Duration::from_secs(1);

/// A program with its maps. Each memory holds every lane's copy.
#[derive(Clone)]
pub struct Loaded {
    pub built: Arc<Built>,
    pub maps: Vec<Memory>,
}

impl Loaded {
    /// The copies of a map: one, or one for each lane.
    pub fn copies(&self, index: usize) -> impl Iterator<Item = Map<'_>> {
        let (shape, memory) = (
            self.built.summary.maps[index].shape,
            self.maps[index].bytes(),
        );
        (0..).map_while(move |copy| Map::new(shape, memory.skip(copy * shape.bytes() as usize)?))
    }
}

pub struct Tenant {
    pub index: usize,
    pub config: config::Tenant,
    pub mtu: u16,
    pub lanes: weft_dataplane::Tenant,
    pub window: Arc<Window>,
    pub keys: Option<Arc<Keys>>,
    pub compiler: Arc<Compiler>,
    pub log: Throttle,
    pub guest: Mutex<device::Session>,
    pub operator: Mutex<operator::Slots>,
}

impl Tenant {
    /// Runs these functions, in order, on the tenant's ingress.
    pub fn set_functions(
        &self,
        owner: weft_dataplane::Owner,
        slots: &[Option<Loaded>],
    ) -> Option<()> {
        use weft_runtime::chain::{OUT, straight};
        let functions = slots
            .iter()
            .flatten()
            .filter(|loaded| loaded.built.summary.is_function);
        let mut nodes: Vec<_> = (1..)
            .zip(functions)
            .map(|(next, loaded)| weft_dataplane::Node {
                code: loaded.built.code.clone(),
                maps: loaded.maps.clone(),
                hops: straight(next),
                joint: None,
            })
            .collect();
        nodes
            .last_mut()
            .into_iter()
            .for_each(|last| last.hops = straight(OUT));
        self.lanes
            .set_chains(owner, self.lanes.prepare_chains([&nodes, &[]])?);
        Some(())
    }
    /// Why the guest's programs are stopped, if they are.
    pub fn quarantine(&self) -> Option<String> {
        let counters: weft_abi::Counters = self
            .lanes
            .is_quarantined()
            .then(|| self.lanes.counters().into_iter().sum())?;
        Some(format!(
            "quarantined: its programs faulted {} times within a second (in all, {} bad accesses \
             and {} runs out of fuel); once they are mended, the operator can run `weft release \
             {}`",
            self.config.max_faults,
            counters.get(Counter::DropFault),
            counters.get(Counter::DropNoFuel),
            self.config.name
        ))
    }
}

pub struct Host {
    pub config: Config,
    pub dataplane: Dataplane,
    pub tenants: Vec<Arc<Tenant>>,
    compiler: Arc<Compiler>,
}

fn settings(config: &Config, keys: Option<&Keys>) -> Settings {
    let port = |(index, port): (usize, &config::Port)| PortSettings {
        name: port.name.clone(),
        device: port.device(index),
        mtu: port.mtu,
    };
    let tenant = |(index, tenant): (usize, &config::Tenant)| TenantSettings {
        id: index,
        wire: None,
        extra_addresses: Vec::new(),
        port: config.port_of(tenant),
        mac: tenant.mac_address().unwrap_or_default(),
        mtu: config.mtu_of(tenant),
        addresses: tenant.addresses.clone(),
        gateways: tenant.gateways.clone(),
        lanes: tenant.lanes,
        share: weft_dataplane::Share {
            weight: tenant.weight,
            ..Default::default()
        },
        fuel: tenant.max_cost,
        max_faults: tenant.max_faults,
        rights: keys.map(|keys| keys.rights(index)),
    };
    Settings {
        workers: (0..config.worker_count())
            .map(|worker| config.cores.get(worker).copied())
            .collect(),
        spin: Duration::from_micros(config.spin_us.into()),
        takes_turns: false,
        dpdk_arguments: config.dpdk_args.clone(),
        ports: config.ports.iter().enumerate().map(port).collect(),
        tenants: config.tenants.iter().enumerate().map(tenant).collect(),
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<thread::Thread> {
    Ok(thread::Builder::new()
        .name(name.into())
        .spawn(work)?
        .thread()
        .clone())
}

impl Host {
    /// The threads run until the process ends. Once a socket exists, it is served.
    pub fn start(
        config: Config,
        provider: Provider,
        endpoints: Endpoints,
    ) -> Result<(Arc<Self>, Sockets)> {
        certificate::public_keys(
            &[
                &config.admission.trusted_keys[..],
                &config.admission.revoked_keys,
            ]
            .concat(),
        )?;
        let mut sockets = Sockets::claim(&config.runtime_dir)?;
        let keys = config
            .protection_keys
            .then(Keys::take)
            .transpose()?
            .map(Arc::new);
        let windows = Window::reserve(config.tenants.len(), keys.as_deref())?;
        let (started, host) = mpsc::channel::<Arc<Self>>();
        let watcher = spawn("weft-watcher", move || {
            host.iter().for_each(|host| host.watch_tenants())
        })?;
        let dataplane = Dataplane::start(&settings(&config, keys.as_deref()), &watcher)?;
        let compiler = Compiler::new(provider, &config).with_context(|| {
            format!(
                "cannot keep compiled code in {}: set `runtime_dir` to a folder that this user \
                 can write",
                config.runtime_dir.display()
            )
        })?;
        let tenant = |(index, tenant): (usize, &config::Tenant)| Tenant {
            index,
            config: tenant.clone(),
            mtu: config.mtu_of(tenant),
            lanes: dataplane.tenant(index).expect("it was in the settings"),
            window: windows[index].clone(),
            keys: keys.clone(),
            compiler: compiler.clone(),
            log: Throttle::new(&tenant.name),
            guest: Mutex::default(),
            operator: Mutex::default(),
        };
        let tenants = config
            .tenants
            .iter()
            .enumerate()
            .map(tenant)
            .map(Arc::new)
            .collect();
        let host = Arc::new(Self {
            config,
            dataplane,
            tenants,
            compiler,
        });
        started.send(host.clone())?;

        device::catch_bus_errors()?;
        host.serve_tenants(&mut sockets, endpoints)?;
        if let Some(folder) = host.config.admission.registry.clone() {
            let host = host.clone();
            spawn("weft-registry", move || {
                host.watch_registry(&Registry(&folder))
            })?;
        }
        let (listener, served) = (
            sockets.listen(
                operator::socket(&host.config.runtime_dir),
                &Access::default(),
            )?,
            host.clone(),
        );
        spawn("weft-operator", move || operator::serve(&served, &listener))?;
        Ok((host, sockets))
    }

    fn serve_tenants(&self, sockets: &mut Sockets, mut endpoints: Endpoints) -> Result<()> {
        let is_alone = self.tenants.len() == 1;
        for tenant in &self.tenants {
            let usual = || Endpoint::Path(self.config.socket_of(&tenant.config));
            let server = device::Server::new(tenant.clone())?;
            let listener = match endpoints.remove(&tenant.index).unwrap_or_else(usual) {
                Endpoint::Path(path) => {
                    sockets.listen(path, &self.config.access_of(&tenant.config))?
                }
                Endpoint::Listener(listener) => listener,
                Endpoint::Stream(stream) => {
                    spawn("weft-vhost", move || {
                        server.converse(stream);
                        // Nobody is left to serve.
                        if is_alone {
                            let _ = kill(Pid::this(), Signal::SIGTERM);
                        }
                    })?;
                    continue;
                }
            };
            spawn("weft-vhost", move || server.listen(&listener))?;
        }
        Ok(())
    }

    /// Readies the backend for the end of the process.
    pub fn stop(&self) {
        self.compiler.suspects.close();
        self.dataplane.stop();
    }

    fn watch_tenants(&self) {
        let mut quarantined = vec![false; self.tenants.len()];
        loop {
            for (tenant, was_quarantined) in self.tenants.iter().zip(&mut quarantined) {
                for trace in tenant.lanes.take_news().unwrap_or_default() {
                    trace.lines().iter().for_each(|line| {
                        tenant.log.log(Level::Info, format_args!("printk: {line}"))
                    });
                }
                let reason = tenant.quarantine();
                if let (false, Some(reason)) =
                    (std::mem::replace(was_quarantined, reason.is_some()), reason)
                {
                    tenant.log.always(Level::Warn, reason);
                }
            }
            thread::sleep(PAUSE);
            thread::park();
        }
    }

    /// Compiles each program as it is registered, so that loading it takes no time. The folder is
    /// polled, since a shared file system sends no events.
    fn watch_registry(&self, registry: &Registry<'_>) {
        let mut seen = HashMap::new();
        loop {
            for name in registry.names().unwrap_or_default() {
                let changed = registry
                    .path(&name)
                    .ok()
                    .and_then(|path| path.metadata().ok()?.modified().ok());
                if seen.insert(name.clone(), changed) == Some(changed) {
                    continue;
                }
                let build = |tenant: &Arc<Tenant>| {
                    tenant
                        .compiler
                        .build(Asker::Registry, &tenant.config, Source::Named(&name), None)
                        .err()
                };
                match &self.tenants.iter().filter_map(build).collect::<Vec<_>>()[..] {
                    refusals @ [first, ..] if refusals.len() == self.tenants.len() => {
                        log::warn!("registry: `{name}` is refused: {first}")
                    }
                    _ => log::info!("registry: `{name}` is compiled"),
                }
            }
            thread::sleep(PAUSE);
        }
    }
}
