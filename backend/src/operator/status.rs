//! Describes a running backend.

use serde_json::{Value, json};
use weft_abi::Counters;
use weft_dataplane::Owner;
use weft_observe::status as shown;

use crate::device::Session;
use crate::host::{Host, Loaded, Tenant};
use crate::lock;

/// Every program of a tenant with its name, or the number of its slot: the operator's first.
pub fn programs(tenant: &Tenant, session: &Session) -> Vec<(Owner, String, Loaded)> {
    let rig = tenant.rig();
    let operators = rig.functions.iter().map(|running| {
        (
            Owner::Operator,
            running.function.name.clone(),
            running.loaded.clone(),
        )
    });
    let guests = session.attached.iter().enumerate();
    let guests =
        guests.filter_map(|(slot, loaded)| Some((Owner::Guest, slot.to_string(), loaded.clone()?)));
    operators.chain(guests).collect()
}

/// How a program is named on the command line.
pub fn place(side: Owner, slot: &str) -> String {
    format!(
        "{}/{slot}",
        if side == Owner::Guest {
            "guest"
        } else {
            "operator"
        }
    )
}

pub fn program(side: Owner, slot: &str, loaded: &Loaded) -> Value {
    json!(describe(side, slot, loaded))
}

fn describe(side: Owner, slot: &str, loaded: &Loaded) -> shown::Program {
    let (built, summary) = (&loaded.built, &loaded.built.summary);
    let pick = |holds, [yes, no]: [&str; 2]| if holds { yes } else { no }.into();
    shown::Program {
        place: place(side, slot),
        name: summary.entries[summary.main].clone(),
        kind: pick(summary.is_function, ["function", "protocol"]),
        digest: hex::encode(summary.digest),
        proof: format!("{:?}", built.proof()).to_lowercase(),
        tier: pick(built.is_optimised(), ["optimised", "quick"]),
        instructions: summary.instructions,
        cost: summary.cost,
        handlers: Vec::new(),
    }
}

fn counters(counters: Counters) -> shown::Counters {
    let named = counters.iter().map(|(it, count)| (it.name().into(), count));
    shown::Counters(named.collect())
}

pub fn status(host: &Host) -> shown::Status {
    let port = |(index, port): (usize, &crate::config::Port)| shown::Port {
        name: port.name.clone(),
        counters: counters(host.dataplane.port_counters(index)),
        ..Default::default()
    };
    let tenant = |tenant: &Tenant| {
        let (lanes, quarantine) = (tenant.lanes.counters(), tenant.quarantine());
        let failure = tenant.rig().failure.clone();
        let state = match (&quarantine, lock(&tenant.guest).is_started) {
            _ if failure.is_some() => "shut",
            _ if tenant.config.wire.is_some() => "wire",
            (Some(_), _) => "quarantined",
            (_, true) => "running",
            _ => "detached",
        };
        let programs = programs(tenant, &lock(&tenant.guest));
        let describe = |(side, slot, loaded): (_, String, _)| describe(side, &slot, &loaded);
        shown::Tenant {
            name: tenant.config.name.clone(),
            state: state.into(),
            reason: failure.or(quarantine),
            quarantined_programs: tenant.compiler.suspects.of(&tenant.config.name),
            programs: programs.into_iter().map(describe).collect(),
            counters: counters(lanes.iter().copied().sum()),
            lanes: lanes.into_iter().map(counters).collect(),
            port: tenant.config.port.clone(),
            weight: tenant.live().weight,
            ..Default::default()
        }
    };
    shown::Status {
        version: env!("CARGO_PKG_VERSION").into(),
        metrics: crate::observe::metrics::address().map(|address| address.to_string()),
        ports: host.config.ports.iter().enumerate().map(port).collect(),
        tenants: host.tenants().iter().map(|each| tenant(each)).collect(),
        ..Default::default()
    }
}
