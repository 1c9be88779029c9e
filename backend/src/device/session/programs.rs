//! The programs in a guest's slots, and where their maps lie.

use std::sync::Arc;

use weft_abi::Plain;
use weft_abi::control::{self, Admitted, MapInfo, Placement};

use super::Session;
use crate::compiler::{Built, Times};
use crate::device::limits::check_programs;
use crate::device::request::{Failure, invalid};
use crate::host::{Loaded, Tenant};

impl Session {
    /// Keeps a program for the `Attach` that follows, and describes it.
    pub fn admitted(&mut self, slot: usize, built: Arc<Built>, times: Times) -> Vec<u8> {
        let summary = &self.admitted[slot].insert(built).summary;
        let flag = |flag, is_set: bool| if is_set { flag } else { 0 };
        let [verify_micros, compile_micros] = times.map(|time| time.as_micros() as u32);
        let admitted = Admitted {
            digest: summary.digest,
            cost: summary.cost.unwrap_or(0),
            instructions: summary.instructions,
            map_count: summary.maps.len() as u32,
            verify_micros,
            compile_micros,
            flags: flag(control::FUNCTION, summary.is_function)
                | flag(control::CONFINED, summary.cost.is_none()),
            reserved: 0,
        };
        let mut reply = admitted.as_bytes().to_vec();
        for map in &summary.maps {
            let mut info = MapInfo {
                shape: map.shape,
                flags: flag(control::PINNED, map.pinned),
                ..MapInfo::default()
            };
            info.name
                .iter_mut()
                .zip(map.name.bytes())
                .for_each(|(to, from)| *to = from);
            reply.extend(info.as_bytes());
        }
        reply
    }

    pub(super) fn attach(
        &mut self,
        tenant: &Tenant,
        slot: usize,
        placements: &[Placement],
    ) -> Result<(), Failure> {
        let arena = &self.arena()?.memory;
        let built = self.admitted[slot].clone().ok_or_else(|| {
            invalid(format!(
                "no program was admitted to slot {slot}: admit one first"
            ))
        })?;
        let summary = &built.summary;
        if self.attached[slot]
            .as_ref()
            .is_some_and(|old| old.built.summary.is_function != summary.is_function)
        {
            return Err(invalid(
                "a protocol and a function cannot replace each other: use another slot, or detach \
                 first",
            ));
        }
        if placements.len() != summary.maps.len() {
            return Err(invalid(format!(
                "the program has {} maps, and {} were placed",
                summary.maps.len(),
                placements.len()
            )));
        }
        let mut maps = Vec::new();
        for (map, &Placement { offset, flags }) in summary.maps.iter().zip(placements) {
            let length =
                map.shape.bytes() as usize * map.shape.copies(tenant.config.lanes as u32) as usize;
            let is_sound = u64::from(offset).is_multiple_of(weft_abi::map::ALIGN)
                && flags & !control::FRESH == 0;
            let misplaced = || {
                invalid(format!(
                    "map `{}` cannot lie at offset {offset}: it needs {length} bytes of the \
                     arena, at a multiple of 64",
                    map.name
                ))
            };
            maps.push(
                arena
                    .range(offset as usize, length)
                    .filter(|_| is_sound)
                    .ok_or_else(misplaced)?,
            );
        }
        let loaded = Loaded {
            built: built.clone(),
            maps,
        };
        let mut attached = self.attached.clone();
        attached[slot] = Some(loaded.clone());
        check_programs(&tenant.live(), &attached)?;
        for (index, _) in placements
            .iter()
            .enumerate()
            .filter(|(_, placement)| placement.flags == control::FRESH)
        {
            loaded
                .copies(index)
                .for_each(|copy| copy.initialise(&summary.maps[index].initial, fastrand::u64(..)));
        }
        match summary.is_function {
            true => self.chains.enforce(tenant, &attached, self.is_started),
            false => tenant.lanes.attach(slot, &built.code, &loaded.maps),
        }
        .ok_or_else(|| invalid("the maps do not fit"))?;
        self.attached = attached;
        Ok(())
    }

    pub(super) fn detach(&mut self, tenant: &Tenant, slot: usize) -> Result<(), Failure> {
        self.arena()?;
        self.claims.retain(|claim| claim.slot as usize != slot);
        tenant.lanes.set_claims(&self.claims);
        tenant.lanes.detach(slot);
        (self.attached[slot], self.admitted[slot]) = (None, None);
        self.chains.enforce(tenant, &self.attached, self.is_started);
        Ok(())
    }

    pub(super) fn set_chain(&mut self, tenant: &Tenant, body: &[u8]) -> Result<(), Failure> {
        self.arena()?;
        self.chains.edit(body)?;
        self.chains.enforce(tenant, &self.attached, self.is_started);
        Ok(())
    }
}
