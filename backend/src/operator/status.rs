//! Describes a running backend.

use serde_json::{Value, json};
use weft_abi::Counters;
use weft_dataplane::Side;

use crate::device::Session;
use crate::host::{Host, Loaded, Tenant};
use crate::lock;

/// Every program of a tenant, in the order that packets meet them.
pub fn programs(tenant: &Tenant, session: &Session) -> Vec<(Side, usize, Loaded)> {
    let operator = lock(&tenant.operator).current.clone();
    let guest = session.attached.clone();
    let side = |(side, slots): (Side, [Option<Loaded>; _])| {
        (0..)
            .zip(slots)
            .filter_map(move |(slot, loaded)| Some((side, slot, loaded?)))
    };
    [(Side::Operator, operator), (Side::Guest, guest)]
        .into_iter()
        .flat_map(side)
        .collect()
}

/// How a program is named on the command line.
pub fn place(side: Side, slot: usize) -> String {
    format!(
        "{}/{slot}",
        if side == Side::Guest {
            "guest"
        } else {
            "operator"
        }
    )
}

pub fn program(side: Side, slot: usize, loaded: &Loaded) -> Value {
    let (built, summary) = (&loaded.built, &loaded.built.summary);
    json!({
        "place": place(side, slot),
        "name": summary.entries[summary.main],
        "kind": if summary.is_function { "function" } else { "protocol" },
        "digest": hex::encode(summary.digest),
        "proof": format!("{:?}", built.proof()).to_lowercase(),
        "tier": if built.is_optimised() { "optimised" } else { "quick" },
        "instructions": summary.instructions,
        "cost": summary.cost,
    })
}

fn counters(counters: Counters) -> Value {
    counters
        .iter()
        .map(|(counter, value)| (counter.name(), value))
        .collect()
}

pub fn status(host: &Host) -> Value {
    let port = |(index, port): (usize, &crate::config::Port)| {
        let counters = counters(host.dataplane.port_counters(index));
        json!({ "name": port.name, "counters": counters })
    };
    let tenant = |tenant: &Tenant| {
        let (lanes, quarantine) = (tenant.lanes.counters(), tenant.quarantine());
        let state = match (&quarantine, lock(&tenant.guest).is_started) {
            (Some(_), _) => "quarantined",
            (_, true) => "running",
            _ => "detached",
        };
        let programs = programs(tenant, &lock(&tenant.guest));
        let describe = |(side, slot, loaded)| program(side, slot, &loaded);
        json!({
            "name": tenant.config.name,
            "state": state,
            "reason": quarantine,
            "quarantined_programs": tenant.compiler.suspects.of(&tenant.config.name),
            "programs": programs.into_iter().map(describe).collect::<Value>(),
            "counters": counters(lanes.iter().copied().sum()),
            "lanes": lanes.into_iter().map(counters).collect::<Value>(),
        })
    };
    json!({
        "ports": host.config.ports.iter().enumerate().map(port).collect::<Value>(),
        "tenants": host.tenants.iter().map(|each| tenant(each)).collect::<Value>(),
    })
}
