//! Brings a running backend in line with a config: wholly, or not at all.
//!
//! All that can be refused comes first, and touches nothing that runs: the checks, the compiling,
//! the new maps and the new sockets. Then the config is stored, and only then put in force.

use std::borrow::Cow;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
use log::Level;
use serde::{Deserialize, Serialize};

use super::doors::Doors;
use super::settings::settings;
use super::{Host, Tenant};
use crate::config::{self, Config};
use crate::lock;
use crate::operator::{Intent, Rig, Rigger, State, Stored};
use crate::stage::Crew;
use crate::throttle::Throttle;

/// What is in force. Whoever holds it is the one to change the backend.
pub struct Applied {
    pub config: Config,
    /// The digest of the config file, and of those that it names, when they were last read.
    pub source: String,
    pub doors: Doors,
}

/// The names of the tenants and wires that a change touched.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    pub added: Vec<String>,
    pub changed: Vec<String>,
    /// Their guests were disconnected, to come back to the new settings.
    pub reconnected: Vec<String>,
    pub removed: Vec<String>,
}

impl Outcome {
    pub fn summary(&self) -> String {
        let lists = [
            ("added", &self.added),
            ("changed", &self.changed),
            ("reconnected", &self.reconnected),
            ("removed", &self.removed),
        ];
        let lists = lists.into_iter().filter(|(_, names)| !names.is_empty());
        let parts: Vec<_> = lists
            .map(|(what, names)| format!("{what}: {}", names.join(", ")))
            .collect();
        if parts.is_empty() {
            "no tenant has changed".into()
        } else {
            parts.join("; ")
        }
    }
}

/// Why a config is applied.
#[derive(Clone, Copy, Default)]
pub struct Occasion<'o> {
    /// One of a tenant's functions is to be loaded even if it looks the same.
    pub function: Option<(&'o str, &'o str, Intent)>,
    /// What the last backend left, at the start.
    pub stored: Option<&'o Stored>,
    /// The config has been in force before, so a function that now fails shuts only its tenant.
    pub is_resumed: bool,
    /// The digest of the file that it comes from, if it does.
    pub source: Option<&'o str>,
}

struct Plan<'p> {
    index: usize,
    config: Cow<'p, config::Tenant>,
    /// The running tenant, if it carries on.
    kept: Option<Arc<Tenant>>,
    rig: Arc<Rig>,
}

impl Host {
    /// Applies what `edit` makes of the config that is in force.
    pub fn change(
        &self,
        occasion: Occasion<'_>,
        edit: impl FnOnce(&mut Config) -> Result<()>,
    ) -> Result<Outcome> {
        let mut applied = lock(&self.applied);
        let mut config = applied.config.clone();
        edit(&mut config)?;
        config.finish()?;
        if let Some(key) = config.fixed_difference(&self.config) {
            bail!(
                "`{key}` cannot change while the backend runs: put it back, or restart the backend"
            );
        }
        let config = config.with_files()?;
        let source = occasion.source.unwrap_or(&applied.source).to_owned();
        let outcome = self.apply(&mut applied.doors, &config, &source, occasion);
        if outcome.is_ok() {
            (applied.config, applied.source) = (config, source);
        }
        let Applied { config, doors, .. } = &mut *applied;
        doors.keep_only(config);
        // A backend that cannot start must leave the last one's maps alone.
        if outcome.is_ok() || occasion.stored.is_none() {
            self.state
                .sweep(self.tenants().iter().map(|tenant| tenant.rig()));
        }
        outcome
    }

    /// Reads the config file again. It wins over all that commands have changed, but for the slots.
    pub fn reload(&self) -> Result<Outcome> {
        let file = Config::read(&self.config_file)?.with_files()?;
        let source = State::digest(&file);
        let occasion = Occasion {
            source: Some(&source),
            ..Occasion::default()
        };
        self.change(occasion, |config| {
            *config = with_slots_of(config, file);
            Ok(())
        })
    }

    fn plan<'p>(&self, config: &'p Config, occasion: Occasion<'_>) -> Result<Vec<Plan<'p>>> {
        let running = self.tenants();
        // A guest that has been sent away can be slow to leave its window, so such come last.
        let (empty, held): (Vec<_>, Vec<_>) = (0..self.windows.len())
            .filter(|&index| running.iter().all(|tenant| tenant.index != index))
            .partition(|&index| Arc::strong_count(&self.windows[index]) == 1);
        let mut free = empty.into_iter().chain(held);
        let mut rigger = Rigger::new(&self.compiler, &self.state);
        let plan = |member: Cow<'p, config::Tenant>| {
            let (name, old) = (
                &member.name,
                running
                    .iter()
                    .find(|tenant| tenant.config.name == member.name),
            );
            let carries_on = |old: &&Arc<Tenant>| {
                old.config.can_become(&member) && old.mtu == config.mtu_of(&member)
            };
            let kept = old.filter(carries_on).cloned();
            let index = kept.as_ref().map(|kept| kept.index).or_else(|| free.next());
            let index = index.context(
                "there is no address space for another tenant: raise `ulimit -v`, and restart",
            )?;
            let function = occasion
                .function
                .filter(|(tenant, ..)| tenant == name)
                .map(|(_, function, intent)| (function, intent));
            let before = old.map(|old| old.rig());
            let rig = match rigger.rig(
                &member,
                (before.as_ref(), kept.is_some()),
                occasion.stored,
                function,
            ) {
                Ok(rig) => rig,
                Err(error) => {
                    let was_shut = before.as_ref().is_some_and(|rig| rig.failure.is_some())
                        && function.is_none();
                    let is_untouched = old.is_some_and(|old| *old.live() == *member);
                    let is_suspect =
                        occasion.stored.is_some() && !self.compiler.suspects.of(name).is_empty();
                    if !(occasion.is_resumed || is_suspect || was_shut && is_untouched) {
                        return Err(error.context(format!("{} `{name}`", member.kind())));
                    }
                    rigger.shut(name, before.as_ref(), occasion.stored, format!("{error:#}"))
                }
            };
            Ok(Plan {
                index,
                config: member,
                kept,
                rig,
            })
        };
        config.members().map(plan).collect()
    }

    fn apply(
        &self,
        doors: &mut Doors,
        config: &Config,
        source: &str,
        occasion: Occasion<'_>,
    ) -> Result<Outcome> {
        let plans = self.plan(config, occasion)?;
        for tenant in &config.tenants {
            doors
                .make(config, tenant)
                .with_context(|| format!("tenant `{}`", tenant.name))?;
        }
        for Plan { config: member, .. } in &plans {
            doors
                .make_for_stages(config, member)
                .with_context(|| format!("{} `{}`", member.kind(), member.name))?;
        }
        let rigs = plans
            .iter()
            .map(|plan| (plan.config.name.as_str(), &*plan.rig));
        let pending = self.state.write(config, source, rigs)?;
        let members: Vec<_> = plans
            .iter()
            .map(|plan| (plan.index, &*plan.config))
            .collect();
        self.dataplane
            .apply(&settings(config, &members, self.keys.as_deref()));
        pending.commit();

        for Plan { config: member, .. } in &plans {
            let granted = doors.grant_to_stages(config, member);
            granted.unwrap_or_else(|error| log::warn!("{}: {error:#}", member.name));
        }
        let (before, mut outcome) = (self.tenants(), Outcome::default());
        let tenants: Vec<_> = plans
            .into_iter()
            .filter_map(|plan| self.enact(config, plan, &before, &mut outcome))
            .collect();
        let is_gone =
            |old: &&Arc<Tenant>| tenants.iter().all(|new| new.config.name != old.config.name);
        outcome.removed.extend(
            before
                .iter()
                .filter(is_gone)
                .map(|old| old.config.name.clone()),
        );
        lock(&self.tenants).clone_from(&tenants);
        for tenant in tenants
            .iter()
            .filter(|tenant| tenant.rig().failure.is_none())
        {
            let served = doors.serve(tenant, config.access_of(&tenant.live()), tenants.len() == 1);
            let served = served.and_then(|()| doors.serve_stages(config, tenant));
            served.unwrap_or_else(|error| {
                tenant.log.always(
                    Level::Error,
                    format_args!("cannot be served ({error:#}): run `weft doctor`, and reload"),
                )
            });
        }
        Ok(outcome)
    }

    fn enact(
        &self,
        config: &Config,
        plan: Plan<'_>,
        before: &[Arc<Tenant>],
        outcome: &mut Outcome,
    ) -> Option<Arc<Tenant>> {
        let Plan {
            index,
            config: member,
            kept,
            rig,
        } = plan;
        let name = member.name.clone();
        let tenant = match kept {
            Some(tenant) => {
                if *tenant.live() != *member || !Arc::ptr_eq(&tenant.rig(), &rig) {
                    *lock(&tenant.live) = Arc::new(member.into_owned());
                    outcome.changed.push(name);
                }
                tenant
            }
            None => {
                match before.iter().any(|old| old.config.name == name) {
                    true => outcome.reconnected.push(name),
                    false => outcome.added.push(name),
                }
                let lanes = self.dataplane.tenant(index)?;
                Arc::new(Tenant {
                    crew: Crew::new(&member, lanes.clone(), config.max_packet()).into(),
                    caller: None,
                    index,
                    config: (*member).clone(),
                    mtu: config.mtu_of(&member),
                    lanes,
                    window: self.windows[index].clone(),
                    keys: self.keys.clone(),
                    compiler: self.compiler.clone(),
                    log: Throttle::new(&member.name).into(),
                    live: Mutex::new(Arc::new(member.into_owned())),
                    allowances: Default::default(),
                    guest: Mutex::default(),
                    operator: Mutex::default(),
                })
            }
        };
        let old = std::mem::replace(&mut *lock(&tenant.operator), rig.clone());
        match &rig.failure {
            _ if Arc::ptr_eq(&old, &rig) => {}
            Some(failure) => tenant.log.always(Level::Error, failure),
            None => {
                let [ingress, egress] = &rig.chains;
                let chains = tenant
                    .lanes
                    .prepare_chains([&ingress.nodes, &egress.nodes])?;
                tenant.crew.enforce(&rig, chains);
            }
        }
        Some(tenant)
    }
}

/// `file`, with what `weft program` has loaded into the slots that it leaves empty.
pub fn with_slots_of(old: &Config, mut file: Config) -> Config {
    for member in old.members() {
        let Some(functions) = file.functions_of(&member.name) else {
            continue;
        };
        for function in member
            .functions
            .iter()
            .filter(|function| function.is_in_slot())
        {
            if functions.iter().all(|other| other.name != function.name) {
                functions.push(function.clone());
            }
        }
    }
    file
}
