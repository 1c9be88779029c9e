//! The operator's functions on a tenant. Their maps are in backend memory.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use weft_abi::MAX_SLOTS;
use weft_abi::map::{MapKind, ShapeChange};
use weft_admission::MapDefinition;
use weft_dataplane::{Memory, Owner};

use super::status;
use crate::compiler::{self, Asker, Source};
use crate::host::{Loaded, Tenant};
use crate::lock;

#[derive(Default)]
pub struct Slots {
    pub current: [Option<Loaded>; MAX_SLOTS],
    previous: [Option<Loaded>; MAX_SLOTS],
}

fn check_slot(slot: usize) -> Result<()> {
    ensure!(
        slot < MAX_SLOTS,
        "there is no slot {slot}: use 0 to {}",
        MAX_SLOTS - 1
    );
    Ok(())
}

impl Slots {
    /// The memory that a map of a new program in `slot` takes over, if any.
    fn inherit(&self, slot: usize, new: &MapDefinition) -> Result<Option<Memory>> {
        // These two mean something only within their own object.
        if new.is(MapKind::Constants) || new.is(MapKind::Programs) {
            return Ok(None);
        }
        let named = |loaded: &Loaded, must_be_pinned: bool| {
            let mut maps = loaded.built.summary.maps.iter().zip(&loaded.maps);
            maps.find(|(map, _)| map.name == new.name && (map.pinned || !must_be_pinned))
                .map(|(map, memory)| (map.shape, memory.clone()))
        };
        let shared = self
            .current
            .iter()
            .flatten()
            .filter(|_| new.pinned)
            .find_map(|other| named(other, true));
        match shared.or_else(|| named(self.current[slot].as_ref()?, false)) {
            Some((old, _)) if old != new.shape => bail!(
                "{}",
                ShapeChange {
                    name: &new.name,
                    old,
                    new: new.shape
                }
            ),
            found => Ok(found.map(|(_, memory)| memory)),
        }
    }

    fn switch(&mut self, tenant: &Tenant, slot: usize, loaded: Loaded) -> Result<Value> {
        let mut all = self.current.clone();
        all[slot] = Some(loaded.clone());
        tenant
            .set_functions(Owner::Operator, &all)
            .context("the maps do not fit")?;
        let description = status::program(Owner::Operator, slot, &loaded);
        self.previous[slot] = self.current[slot].replace(loaded);
        Ok(description)
    }
}

pub fn load(
    tenant: &Tenant,
    slot: usize,
    source: Source<'_>,
    function: Option<String>,
) -> Result<Value> {
    check_slot(slot)?;
    let (built, _) = tenant
        .compiler
        .build(Asker::Operator, &tenant.config, source, function)?;
    ensure!(
        built.summary.is_function,
        "this is a protocol, which needs its guest's queues: load it from the guest"
    );
    compiler::check_lanes(&built.summary, tenant.config.lanes)?;
    let mut slots = lock(&tenant.operator);
    let (mut loaded, mut fresh) = (
        Loaded {
            built: built.clone(),
            maps: Vec::new(),
        },
        Vec::new(),
    );
    for (index, map) in built.summary.maps.iter().enumerate() {
        let length =
            map.shape.bytes() as usize * map.shape.copies(tenant.config.lanes as u32) as usize;
        let inherited = slots.inherit(slot, map)?;
        fresh.extend(inherited.is_none().then_some(index));
        let new = || {
            Memory::private(length)
                .with_context(|| format!("there is no memory for map `{}`", map.name))
        };
        loaded.maps.push(inherited.map_or_else(new, Ok)?);
    }
    for index in fresh {
        loaded.copies(index).for_each(|copy| {
            copy.initialise(&built.summary.maps[index].initial, fastrand::u64(..))
        });
    }
    slots.switch(tenant, slot, loaded)
}

pub fn roll_back(tenant: &Tenant, slot: usize) -> Result<Value> {
    check_slot(slot)?;
    let mut slots = lock(&tenant.operator);
    let previous = slots.previous[slot]
        .clone()
        .with_context(|| format!("slot {slot} has no earlier program to go back to"))?;
    slots.switch(tenant, slot, previous)
}

pub fn unload(tenant: &Tenant, slot: usize) -> Result<()> {
    check_slot(slot)?;
    let mut slots = lock(&tenant.operator);
    slots.current[slot].take().with_context(|| {
        format!("the operator has no program in slot {slot}: `weft status` lists them")
    })?;
    slots.previous[slot] = None;
    tenant.set_functions(Owner::Operator, &slots.current);
    Ok(())
}
