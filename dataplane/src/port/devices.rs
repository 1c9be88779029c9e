//! Opens the ports, and tells their devices whose frames are whose.

use std::io;
use std::sync::Arc;

use weft_runtime::wire::NETWORK_AT;

use super::queue::{Queue, Rings};
use super::xdp::{self, Key};
use super::{Driver, Port, PortSettings, Way, vlan};
use crate::dpdk::{self, Mempool, Rule};
use crate::pool::{Pool, SMALL_MTU};
use crate::settings::Settings;
use crate::switch::Switch;

enum Device {
    Dpdk(dpdk::Device),
    Xdp(xdp::Device),
}

/// The part of each port that no worker owns.
#[derive(Default)]
pub struct Devices(Vec<Device>);

type Opened = (Devices, Arc<Pool>, Vec<Vec<Port>>);

fn about(port: &PortSettings) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::other(format!("port `{}`: {error}", port.name))
}

/// DPDK starts only if it has a port.
fn make_pool(settings: &Settings, buffers: usize) -> io::Result<Pool> {
    let is_jumbo = settings.ports.iter().any(|port| port.mtu > SMALL_MTU);
    let ports = (settings.ports.iter()).filter(|port| port.driver == Driver::Dpdk);
    let devices: Vec<_> = ports.map(|port| (&*port.device, port.mtu)).collect();
    if devices.is_empty() {
        return Pool::plain(buffers, is_jumbo, !settings.ports.is_empty());
    }
    let buffers = buffers + settings.workers.len() * devices.len() * dpdk::QUEUE_BUFFERS;
    let (extra, has_af_xdp) = (
        &settings.dpdk_arguments,
        devices.len() < settings.ports.len(),
    );
    let start = || Mempool::start(&devices, extra, (buffers, is_jumbo), has_af_xdp);
    // DPDK pins the thread that starts it.
    let started = std::thread::scope(|scope| scope.spawn(start).join());
    let pool = started.map_err(|_| io::Error::other("DPDK did not start"))?;
    pool.map(Pool::Dpdk)
}

fn start(
    port: &PortSettings,
    interface: Option<xdp::Device>,
    pool: &Arc<Pool>,
    workers: usize,
) -> io::Result<(Device, Vec<Rings>)> {
    match (interface, &**pool) {
        (Some(device), _) => {
            let queues = device.start(pool, workers, port.offloads == Some(true))?;
            let rings = queues.into_iter().map(Rings::Xdp).collect();
            Ok((Device::Xdp(device), rings))
        }
        (None, &Pool::Dpdk(pool)) => {
            let wishes = (port.mtu, port.offloads);
            let (device, queues) = dpdk::Device::open(&port.device, wishes, pool, workers)?;
            let rings = queues.into_iter().map(Rings::Dpdk).collect();
            Ok((Device::Dpdk(device), rings))
        }
        (None, Pool::Plain(_)) => Err(io::Error::other("DPDK has not started")),
    }
}

impl Devices {
    /// With them come the pool, and each worker's view of the ports. The workers hold up to
    /// `buffers` themselves.
    pub fn open(settings: &Settings, buffers: usize) -> io::Result<Opened> {
        let attach = |port: &PortSettings| {
            let device =
                (port.driver == Driver::AfXdp).then(|| xdp::Device::open(&port.device, port.mtu));
            device.transpose().map_err(about(port))
        };
        let interfaces: Vec<_> = (settings.ports.iter().map(attach)).collect::<io::Result<_>>()?;
        let lent: usize = interfaces.iter().flatten().map(xdp::Device::buffers).sum();
        let pool = Arc::new(make_pool(settings, buffers + lent)?);

        let mut views: Vec<Vec<Port>> = settings.workers.iter().map(|_| Vec::new()).collect();
        let mut devices = Self::default();
        for (port, interface) in settings.ports.iter().zip(interfaces) {
            let (device, rings) =
                start(port, interface, &pool, views.len()).map_err(about(port))?;
            devices.0.push(device);
            let (count, has_offloads) = (rings.len(), rings.iter().all(Rings::has_offloads));
            let mut own = (rings.into_iter()).map(|rings| Way::Own(Box::new(Queue::new(rings))));
            for (worker, view) in views.iter_mut().enumerate() {
                view.push(Port {
                    way: own.next().unwrap_or(Way::Through(worker % count.max(1))),
                    longest: NETWORK_AT + vlan::TAG + usize::from(port.mtu),
                    has_offloads,
                });
            }
        }
        Ok((devices, pool, views))
    }

    /// Must follow each change of switch.
    pub fn follow(&mut self, switch: &Switch) {
        for (port, device) in self.0.iter_mut().enumerate() {
            // What a tunnel carries is hidden from the device.
            let owners = (switch.owners())
                .filter(|(network, ..)| (network.port.into(), network.vni) == (port, 0));
            match device {
                Device::Dpdk(device) => device.steer(owners.map(|(network, address, member)| {
                    let workers = member.lanes.iter().map(|lane| lane.worker as u16);
                    Rule {
                        vlan: network.vlan,
                        address,
                        workers: workers.collect(),
                    }
                })),
                Device::Xdp(device) => {
                    let endpoints = (switch.overlay.endpoints())
                        .filter(|(network, _)| usize::from(network.port) == port);
                    let addresses = owners.map(|(network, address, _)| (network, address));
                    let keys = (addresses.chain(endpoints))
                        .map(|(network, address)| Key::new(network.vlan, address))
                        .chain(switch.wire(port).map(|_| Key::EVERY_FRAME));
                    (device.take(keys)).unwrap_or_else(|error| log::error!("{error}"));
                }
            }
        }
    }
}
