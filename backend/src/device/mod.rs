//! The vhost-user side of a tenant.
//!
//! `vhost` takes the hypervisor's messages, and keeps what they say as a `setup`. After each, the
//! tenant's device is brought in line with it: `weft`, whose `rings` carry requests for its
//! `session`, or an ordinary `net` device. `memory` maps the guest, as far as each file's
//! `backing` and the `budget` allow, and `dirty` logs writes to it.

mod backing;
mod budget;
mod bus;
mod chains;
mod dirty;
mod limits;
mod memory;
mod net;
mod primed;
mod request;
mod rings;
mod session;
mod setup;
mod vhost;
mod weft;

use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use log::Level;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use weft_dataplane::Ringer;

pub use self::budget::{Budget, GROUP_MAPPINGS, TENANT_MAPPINGS};
pub use self::bus::catch_bus_errors;
pub use self::limits::Allowances;
pub use self::session::Session;
use crate::config::DeviceKind;
use crate::host::Tenant;
use crate::lock;

/// The pause after a connection, which keeps a tenant that reconnects for ever from costing much.
const PAUSE: Duration = Duration::from_millis(5);

const SHARE_HINT: &str = "the guest's memory is not shared with the backend: give QEMU `-object \
                          memory-backend-memfd,id=m,size=SIZE,share=on -machine \
                          memory-backend=m`, or Cloud Hypervisor `--memory shared=on`";

/// Serves a tenant's hypervisors. While none is connected, it has no thread but the caller's.
pub struct Server {
    tenant: Arc<Tenant>,
    ringer: Mutex<Ringer>,
    /// Whether it is closed, and the connection that closing must end.
    connection: Mutex<(bool, Option<UnixStream>)>,
    closed: EventFd,
}

impl Server {
    pub fn new(tenant: Arc<Tenant>) -> Result<Self> {
        Ok(Self {
            tenant,
            ringer: Mutex::new(Ringer::new()?),
            connection: Mutex::default(),
            closed: EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?,
        })
    }

    pub fn serves(&self, tenant: &Arc<Tenant>) -> bool {
        Arc::ptr_eq(&self.tenant, tenant)
    }

    /// Ends the connection, and has [`Server::listen`] return soon.
    pub fn close(&self) {
        let (is_closed, stream) = &mut *lock(&self.connection);
        *is_closed = true;
        if let Some(stream) = stream {
            let _ = stream.shutdown(Shutdown::Both);
        }
        let _ = self.closed.write(1);
    }

    /// Serves one connection after another. A second hypervisor waits until the first has gone.
    pub fn listen(&self, listener: &UnixListener) {
        // The next server shares the listener for a moment.
        let _ = listener.set_nonblocking(true);
        loop {
            let mut both = [listener.as_fd(), self.closed.as_fd()]
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let _ = poll(&mut both, PollTimeout::NONE);
            if lock(&self.connection).0 {
                return;
            }
            if let Ok((stream, _)) = listener.accept() {
                self.converse(stream);
            }
            std::thread::sleep(PAUSE);
        }
    }

    /// Returns when the connection has ended, and the guest's memory has been let go of.
    pub fn converse(&self, stream: UnixStream) {
        match &mut *lock(&self.connection) {
            (true, _) => return,
            (false, copy) => *copy = stream.try_clone().ok(),
        }
        let tenant = &*self.tenant;
        let outcome = match tenant.config.device {
            DeviceKind::Weft => weft::with_device(tenant, &self.ringer, |device| {
                vhost::converse(stream, tenant, device)
            }),
            DeviceKind::VirtioNet => vhost::converse(stream, tenant, &net::Net::new(tenant)),
        };
        // The last close also closes the files in unread messages, which can wait for as long as
        // the tenant likes. So it is this thread's, with nothing locked.
        let copy = lock(&self.connection).1.take();
        drop(copy);
        match outcome {
            Ok(()) => tenant.log.log(Level::Info, "disconnected"),
            Err(error) => tenant
                .log
                .log(Level::Warn, format_args!("disconnected: {error}")),
        }
    }
}
