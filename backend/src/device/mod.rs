//! The vhost-user side of a tenant: `vhost` is the device, `rings` reads and writes its
//! virtqueues, `session` answers requests, and `memory` maps the arena.

mod bus;
mod memory;
mod rings;
mod session;
mod vhost;

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ::vhost::vhost_user::{Error as VhostError, Listener};
use anyhow::{Result, anyhow};
use log::Level;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use vhost_user_backend::{Error, VhostUserDaemon};
use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};
use vmm_sys_util::epoll::EventSet;
use weft_dataplane::Ringer;

pub use self::bus::catch_bus_errors;
pub use self::session::Session;
use self::vhost::{BUS_ERROR, Device, LOOK_AGAIN};
use crate::host::Tenant;

/// The pause after a connection, which keeps a tenant that reconnects for ever from costing much.
const PAUSE: Duration = Duration::from_millis(5);

/// Serves one connection after another. A second hypervisor waits until the first has gone.
pub fn serve(tenant: &Arc<Tenant>, socket: UnixListener) {
    let (ringer, waiting) = match (Ringer::new(), socket.try_clone()) {
        (Ok(ringer), Ok(waiting)) => (Arc::new(Mutex::new(ringer)), waiting),
        (Err(error), _) | (_, Err(error)) => return log::error!("{}: {error}", tenant.config.name),
    };
    let mut listener = Listener::from(socket);
    loop {
        // A tenant that is not connected has no threads but this one.
        let _ = poll(
            &mut [PollFd::new(
                std::os::fd::AsFd::as_fd(&waiting),
                PollFlags::POLLIN,
            )],
            PollTimeout::NONE,
        );
        match connection(tenant, &ringer, &mut listener) {
            Ok(()) => tenant.log.log(Level::Info, "disconnected"),
            Err(error) => tenant
                .log
                .log(Level::Warn, format_args!("disconnected: {error}")),
        }
        std::thread::sleep(PAUSE);
    }
}

fn connection(
    tenant: &Arc<Tenant>,
    ringer: &Arc<Mutex<Ringer>>,
    listener: &mut Listener,
) -> Result<()> {
    let device = Arc::new(Device::new(tenant, ringer)?);
    let memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
    let mut daemon = VhostUserDaemon::new("weft-vhost".into(), device.clone(), memory)
        .map_err(|error| anyhow!("{error}"))?;
    for handler in daemon.get_epoll_handlers() {
        handler.register_listener(device.bus_error.as_raw_fd(), EventSet::IN, BUS_ERROR.into())?;
        handler.register_listener(
            device.look_again.as_raw_fd(),
            EventSet::IN,
            LOOK_AGAIN.into(),
        )?;
        let _ = device.epoll.set(handler.as_raw_fd());
    }
    daemon.start(listener).map_err(|error| anyhow!("{error}"))?;
    let _ = daemon
        .shutdown_handle()
        .map(|handle| device.connection.set(handle));
    let outcome = daemon.wait();
    device.close();
    match outcome {
        Ok(()) | Err(Error::HandleRequest(VhostError::Disconnected)) => Ok(()),
        Err(error) => Err(anyhow!("{error}")),
    }
}
