//! Ports, the switch, workers and their scheduler.
//!
//! A packet's way in: `dpdk` receives it, `fabric` finds its lane through `switch`, and `worker`
//! visits that `lane`, which runs the functions and then the protocol that `claims` it. Its way
//! out: the protocol builds it, `lane::network` routes it, and `fabric` sends it.

mod bell;
mod claims;
mod dhcp;
mod discovery;
mod dpdk;
mod fabric;
mod health;
mod keys;
mod lane;
mod nic;
mod pool;
mod program;
mod settings;
mod sleep;
mod switch;
mod tenant;
mod windows;
mod worker;

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle, Thread};

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use weft_abi::Counters;
use weft_runtime::Outbox;

pub use crate::bell::Ringer;
pub use crate::claims::Claims;
pub use crate::dhcp::Lease;
pub use crate::keys::{Keys, Rights};
pub use crate::lane::guest::Bells;
pub use crate::nic::{GuestRam, NicSetup, RingSetup};
pub use crate::program::{Code, Memory};
pub use crate::settings::{PortSettings, Settings, TenantSettings};
pub use crate::tenant::{Side, Tenant};
pub use crate::windows::{MAX_ARENA, Part, Window};

use crate::fabric::{Fabric, Inbox, Neighbour, Port, QUOTA, RING};
use crate::health::Health;
use crate::lane::LaneState;
use crate::pool::Pool;
use crate::sleep::Alarm;
use crate::switch::Switch;
use crate::worker::{Clock, Remote, Worker};

/// Running workers. Dropping it stops them.
pub struct Dataplane {
    workers: Vec<(Remote, JoinHandle<()>)>,
    tenants: Vec<Tenant>,
}

impl Dataplane {
    /// `watcher` is unparked when some tenant has news: see [`Tenant::take_news`].
    pub fn start(settings: &Settings, watcher: &Thread) -> io::Result<Self> {
        let count = settings.workers.len();
        let (pool, ports) = open_ports(settings)?;
        let (switch, clock) = (
            Arc::new(Switch::new(&settings.tenants, count)),
            Clock::new(),
        );
        let alarms = (0..count)
            .map(|_| Alarm::new().map(Arc::new))
            .collect::<io::Result<Vec<_>>>()?;
        let (remotes, inboxes): (Vec<_>, Vec<_>) = alarms.iter().cloned().map(Remote::new).unzip();

        let mut lanes: Vec<Vec<LaneState>> = (0..count).map(|_| Vec::new()).collect();
        let mut dataplane = Self {
            workers: Vec::new(),
            tenants: Vec::new(),
        };
        for (tenant, member) in settings.tenants.iter().zip(&switch.members) {
            let health = Arc::new(Health::new(watcher.clone()));
            for (index, lane) in member.lanes.iter().enumerate() {
                lanes[lane.worker].push(LaneState::new(tenant, index, health.clone()));
            }
            let lanes = member
                .lanes
                .iter()
                .map(|lane| (remotes[lane.worker].clone(), lane.index))
                .collect();
            dataplane.tenants.push(Tenant {
                member: dataplane.tenants.len(),
                guest_mac: Arc::default(),
                lanes,
                health,
                clock: clock.clone(),
            });
        }

        let parts = lanes
            .into_iter()
            .zip(ports)
            .zip(connect(&alarms))
            .zip(inboxes);
        for (index, (((lanes, ports), neighbours), jobs)) in parts.enumerate() {
            let fabric = Fabric {
                worker: index,
                outbox: Box::default(),
                inboxes: lanes
                    .iter()
                    .map(|_| Inbox {
                        frames: Vec::with_capacity(QUOTA),
                        over_quota: 0,
                    })
                    .collect(),
                ports,
                neighbours,
                arrivals: Vec::with_capacity(dpdk::BURST),
                pool: pool.clone(),
            };
            let worker = Worker {
                lanes,
                fabric,
                switch: switch.clone(),
                jobs,
                alarm: alarms[index].clone(),
                ringer: Ringer::new()?,
                clock: clock.clone(),
                spin: settings.spin.as_nanos() as u64,
                floor: 0,
                stopped: false,
            };
            let thread = thread::Builder::new()
                .name(format!("weft-worker{index}"))
                .spawn(|| worker.run())?;
            dataplane.workers.push((remotes[index].clone(), thread));
            let core = settings.workers[index];
            remotes[index]
                .call(move |worker| settle(worker, core))
                .unwrap_or(Ok(()))?;
        }
        Ok(dataplane)
    }

    /// In the order of the settings.
    pub fn tenants(&self) -> &[Tenant] {
        &self.tenants
    }

    /// Returns once the workers have let go of the guests' memory and closed the ports.
    pub fn stop(&self) {
        let stop = |worker: &mut Worker| {
            worker.stopped = true;
            worker.fabric.ports.clear();
            worker.lanes.clear();
        };
        self.workers
            .iter()
            .for_each(|(remote, _)| _ = remote.call(stop));
    }

    pub fn port_counters(&self, port: usize) -> Counters {
        let own = move |worker: &mut Worker| match worker.fabric.ports.get(port) {
            Some(Port::Own(queue)) => queue.counters,
            _ => Counters::default(),
        };
        self.workers
            .iter()
            .filter_map(|(remote, _)| remote.call(own))
            .sum()
    }
}

impl Drop for Dataplane {
    fn drop(&mut self) {
        self.stop();
        self.workers
            .drain(..)
            .for_each(|(_, thread)| _ = thread.join());
    }
}

/// Readies the thread that a worker runs on.
fn settle(worker: &Worker, core: Option<usize>) -> io::Result<()> {
    if let Some(core) = core {
        let mut set = CpuSet::new();
        let pinned = set
            .set(core)
            .and_then(|()| sched_setaffinity(Pid::from_raw(0), &set));
        pinned.map_err(|_| {
            io::Error::other(format!(
                "a worker cannot run on core {core}: list in `cores` only those that this process \
                 may use"
            ))
        })?;
    }
    if let Pool::Dpdk(pool) = *worker.fabric.pool {
        pool.join();
    }
    // The default of 50 µs would make every timer late by that much.
    Ok(nix::sys::prctl::set_timerslack(1000)?)
}

/// The pool, and each worker's view of the ports.
fn open_ports(settings: &Settings) -> io::Result<(Arc<Pool>, Vec<Vec<Port>>)> {
    // Enough for every place that can hold buffers to be full, so that no tenant can use them up.
    let workers = settings.workers.len();
    let lanes: usize = settings.tenants.iter().map(|tenant| tenant.lanes).sum();
    let each_worker = 2 * Outbox::SPARE
        + QUOTA
        + (workers - 1) * RING
        + settings.ports.len() * dpdk::QUEUE_BUFFERS;
    let buffers = lanes * (QUOTA + lane::neighbours::WAITING) + workers * each_worker;
    let mut views: Vec<Vec<Port>> = (0..workers).map(|_| Vec::new()).collect();
    if settings.ports.is_empty() {
        return Ok((Arc::new(Pool::plain(buffers)?), views));
    }
    let start = || dpdk::start(&settings.ports, &settings.dpdk_arguments, buffers);
    // DPDK pins the thread that starts it.
    let pool = thread::scope(|scope| scope.spawn(start).join())
        .map_err(|_| io::Error::other("DPDK did not start"))??;
    for port in &settings.ports {
        let mut queues = dpdk::open(port, pool, workers)?.into_iter();
        let count = queues.len().max(1);
        for (worker, view) in views.iter_mut().enumerate() {
            view.push(
                queues
                    .next()
                    .map_or(Port::Through(worker % count), |queue| {
                        Port::Own(Box::new(queue))
                    }),
            );
        }
    }
    Ok((Arc::new(Pool::Dpdk(pool)), views))
}

/// A pair of rings between every two workers.
fn connect(alarms: &[Arc<Alarm>]) -> Vec<Vec<Option<Neighbour>>> {
    let mut all: Vec<Vec<_>> = alarms
        .iter()
        .map(|_| alarms.iter().map(|_| None).collect())
        .collect();
    for (first, second) in
        (0..alarms.len()).flat_map(|first| (0..first).map(move |second| (first, second)))
    {
        let ((there, arrives), (back, returns)) =
            (rtrb::RingBuffer::new(RING), rtrb::RingBuffer::new(RING));
        all[first][second] = Some(Neighbour {
            to: there,
            from: returns,
            alarm: alarms[second].clone(),
            has_mail: false,
        });
        all[second][first] = Some(Neighbour {
            to: back,
            from: arrives,
            alarm: alarms[first].clone(),
            has_mail: false,
        });
    }
    all
}
