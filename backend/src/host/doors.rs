//! The tenants' sockets, and the threads that serve them.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use log::Level;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{Tenant, spawn};
use crate::config::{self, Access, Config};
use crate::device::Server;
use crate::endpoint::{Endpoint, Endpoints};
use crate::sockets::{self, Sockets};
use crate::stage;

/// It outlasts a change that disconnects the guest, which then comes back by it.
struct Door {
    endpoint: Option<Endpoint>,
    listener: Option<Arc<UnixListener>>,
    /// Nothing if someone else made the socket.
    path: Option<PathBuf>,
    access: Access,
    server: Option<Arc<Server>>,
}

pub struct Doors {
    pub sockets: Sockets,
    /// Both are by the tenants' names.
    given: Endpoints,
    open: HashMap<String, Door>,
    /// The trust groups', by their paths.
    groups: HashMap<PathBuf, stage::Door>,
}

impl Doors {
    pub fn new(sockets: Sockets, given: Endpoints) -> Self {
        Self {
            sockets,
            given,
            open: HashMap::new(),
            groups: HashMap::new(),
        }
    }

    /// Gives a tenant its socket, unless it has one. Connections wait until it is served.
    pub fn make(&mut self, config: &Config, tenant: &config::Tenant) -> Result<()> {
        let access = config.access_of(tenant);
        access.ids()?;
        if self.open.contains_key(&tenant.name) {
            return Ok(());
        }
        let mut door = Door {
            endpoint: None,
            listener: None,
            path: None,
            access,
            server: None,
        };
        let usual = || Endpoint::Path(config.socket_of(tenant));
        match self.given.remove(&tenant.name).unwrap_or_else(usual) {
            Endpoint::Path(path) => {
                door.listener = Some(self.sockets.listen(path.clone(), &door.access)?.into());
                door.path = Some(path);
            }
            Endpoint::Listener(listener) => door.listener = Some(listener.into()),
            stream => door.endpoint = Some(stream),
        }
        self.open.insert(tenant.name.clone(), door);
        Ok(())
    }

    /// Serves this tenant, in the place of any earlier one of its name. `is_alone` has the backend
    /// end with a connection that it was handed.
    pub fn serve(&mut self, tenant: &Arc<Tenant>, access: Access, is_alone: bool) -> Result<()> {
        let Some(door) = self.open.get_mut(&tenant.config.name) else {
            return Ok(());
        };
        if let Some(path) = door.path.as_ref().filter(|_| door.access != access) {
            sockets::grant(path, &access)
                .unwrap_or_else(|error| tenant.log.always(Level::Warn, format_args!("{error:#}")));
        }
        door.access = access;
        if door
            .server
            .as_ref()
            .is_some_and(|server| server.serves(tenant))
        {
            return Ok(());
        }
        door.server.take().inspect(|old| old.close());
        let server = Arc::new(Server::new(tenant.clone())?);
        let (own, listener, endpoint) =
            (server.clone(), door.listener.clone(), door.endpoint.take());
        spawn("weft-vhost", move || match (listener, endpoint) {
            (Some(listener), _) => own.listen(&listener),
            (_, Some(Endpoint::Stream(stream))) => {
                own.converse(stream);
                if is_alone {
                    let _ = kill(Pid::this(), Signal::SIGTERM);
                }
            }
            _ => {}
        })?;
        door.server = Some(server);
        Ok(())
    }

    /// Gives each of a tenant's or a wire's trust groups its socket, unless it has one.
    pub fn make_for_stages(&mut self, config: &Config, member: &config::Tenant) -> Result<()> {
        for (group, stages) in member.groups() {
            let (path, access) = (
                config.socket_of_group(&member.name, group),
                stages[0].access(),
            );
            access.ids()?;
            if let Entry::Vacant(place) = self.groups.entry(path.clone()) {
                let listener = self.sockets.listen(path, &access)?;
                place.insert(stage::Door::new(listener, group, access));
            }
        }
        Ok(())
    }

    /// Gives the groups' sockets their new owners, before anyone is made to join again.
    pub fn grant_to_stages(&mut self, config: &Config, member: &config::Tenant) -> Result<()> {
        for (group, stages) in member.groups() {
            let (path, access) = (
                config.socket_of_group(&member.name, group),
                stages[0].access(),
            );
            if let Some(door) = self.groups.get_mut(&path).filter(|it| it.access != access) {
                sockets::grant(&path, &access)?;
                door.access = access;
            }
        }
        Ok(())
    }

    pub fn serve_stages(&self, config: &Config, tenant: &Arc<Tenant>) -> Result<()> {
        for group in tenant.live().groups().into_keys() {
            let path = config.socket_of_group(&tenant.config.name, group);
            if let Some(door) = self.groups.get(&path) {
                door.serve(tenant)?;
            }
        }
        Ok(())
    }

    /// Disconnects the guests of the tenants that `config` does not have, and removes their
    /// sockets.
    pub fn keep_only(&mut self, config: &Config) {
        let mut wanted = HashSet::new();
        for member in config.members() {
            let groups = member.groups().into_keys();
            wanted.extend(groups.map(|group| config.socket_of_group(&member.name, group)));
        }
        for (path, _) in self.groups.extract_if(|path, _| !wanted.contains(path)) {
            self.sockets.remove(&path);
        }
        for (name, door) in self
            .open
            .extract_if(|name, _| config.tenants.iter().all(|tenant| tenant.name != *name))
        {
            door.server.inspect(|server| server.close());
            match (
                door.path,
                door.listener.and_then(|listener| listener.try_clone().ok()),
            ) {
                (Some(path), _) => self.sockets.remove(&path),
                // A service manager's socket cannot be made again.
                (None, Some(listener)) => _ = self.given.insert(name, Endpoint::Listener(listener)),
                _ => {}
            }
        }
    }
}
