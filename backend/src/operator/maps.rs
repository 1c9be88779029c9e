//! Lists, dumps and edits a tenant's maps.

use anyhow::{Context, Result, bail};

use serde_json::{Value, json};
use weft_abi::map::MapKind;
use weft_dataplane::Owner;
use weft_runtime::Shared;
use weft_runtime::map::Map;

use super::status::{place, programs};
use crate::device::Session;
use crate::host::{Loaded, Tenant};
use crate::lock;
use crate::values::{self, Edit};

pub struct MapName {
    pub name: String,
    /// The program, as `weft status` names it.
    pub place: Option<String>,
}

pub enum Change {
    Set(Value, Value),
    Delete(Value),
}

pub fn list(tenant: &Tenant) -> Value {
    let describe = |(side, slot, loaded): &(Owner, String, Loaded)| {
        let each = |map: &weft_admission::MapDefinition| {
            json!({
                "place": place(*side, slot),
                "name": map.name,
                "shape": map.shape.to_string(),
                "shared": map.pinned,
            })
        };
        loaded
            .built
            .summary
            .maps
            .iter()
            .map(each)
            .collect::<Vec<_>>()
    };
    programs(tenant, &lock(&tenant.guest))
        .iter()
        .flat_map(describe)
        .collect()
}

/// The program that has the map, and the map's index there.
fn find(tenant: &Tenant, session: &Session, wanted: &MapName) -> Result<(Owner, Loaded, usize)> {
    let mut found: Vec<(String, Owner, Loaded, usize)> = Vec::new();
    for (side, slot, loaded) in programs(tenant, session) {
        let index = loaded
            .built
            .summary
            .maps
            .iter()
            .position(|map| map.name == wanted.name);
        let Some(index) = index.filter(|_| {
            wanted
                .place
                .as_ref()
                .is_none_or(|wanted| *wanted == place(side, &slot))
        }) else {
            continue;
        };
        let start = loaded.maps[index].bytes().start();
        if found
            .iter()
            .all(|(_, _, other, at)| other.maps[*at].bytes().start() != start)
        {
            found.push((place(side, &slot), side, loaded, index));
        }
    }
    if let [(first, ..), (second, ..), ..] = &found[..] {
        bail!(
            "{first} and {second} each have a map {:?}: choose one with --place",
            wanted.name
        );
    }
    let (_, side, loaded, index) = found.pop().with_context(|| {
        format!(
            "there is no map {:?}: `weft map list` shows them",
            wanted.name
        )
    })?;
    Ok((side, loaded, index))
}

pub fn dump(tenant: &Tenant, name: &MapName) -> Result<Value> {
    let (side, loaded, index) = find(tenant, &lock(&tenant.guest), name)?;
    let (summary, map) = (&loaded.built.summary, &loaded.built.summary.maps[index]);
    if map.shape.is_ring() && side == Owner::Guest {
        bail!("dumping a ring buffer takes its records, and these are the guest's: read it there");
    }
    if map.is(MapKind::Constants) {
        let mut bytes = map.initial.clone();
        bytes.resize(map.shape.bytes() as usize, 0);
        return Ok(Map::new(map.shape, Shared::from_bytes(&mut bytes))
            .iter()
            .flat_map(|copy| values::dump(summary, map, *copy))
            .collect());
    }
    let mut entries = Vec::new();
    for (lane, copy) in loaded.copies(index).enumerate() {
        for mut entry in values::dump(summary, map, copy) {
            if map.shape.is_per_lane() {
                entry["lane"] = lane.into();
            }
            entries.push(entry);
        }
    }
    Ok(entries.into())
}

/// Each copy is changed by its lane's worker, so that no program sees half of the change.
pub fn edit(tenant: &Tenant, name: &MapName, change: &Change) -> Result<()> {
    // While this is held the device cannot stop, and so its memory may be written.
    let session = lock(&tenant.guest);
    let (_, loaded, index) = find(tenant, &session, name)?;
    let (summary, map) = (&loaded.built.summary, &loaded.built.summary.maps[index]);
    let edit = match change {
        Change::Set(key, value) => Edit::new(summary, map, key, Some(value)),
        Change::Delete(key) => Edit::new(summary, map, key, None),
    }?;
    let apply = |lane| {
        let (loaded, edit) = (loaded.clone(), edit.clone());
        let job = move || {
            loaded
                .copies(index)
                .nth(lane)
                .map_or(Ok(()), |copy| edit.apply(copy))
        };
        tenant
            .lanes
            .between_bursts(lane, job)
            .context("the worker has stopped")?
    };
    let mut outcomes: Vec<_> = (0..loaded.copies(index).count()).map(apply).collect();
    // A key may be in only some lanes' copies.
    if matches!(change, Change::Delete(_)) && outcomes.iter().any(Result::is_ok) {
        outcomes.clear();
    }
    outcomes.into_iter().collect()
}
