//! Loads, replaces and unloads programs, and decides where their maps live.

use std::sync::Arc;
use std::time::Duration;

use weft_abi::Plain;
use weft_abi::control::{self, Admitted, MapInfo, Operation, Placement, Slot};
use weft_abi::map::{MapKind, ShapeChange};
use weft_runtime::map::Map;

use crate::arena::Buffer;
use crate::control::Control;
use crate::{Device, Error, Result};

/// A program's slot. It stays the same when the program is replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Program(pub(crate) usize);

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Source<'a> {
    /// An object file, bare or certified.
    Object(&'a [u8]),
    /// A program of the host's registry.
    Named(&'a str),
}

/// What the host made of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Admission {
    pub digest: [u8; 32],
    pub instructions: u32,
    /// The most instructions for one event, unless the program runs confined, on fuel.
    pub cost: Option<u64>,
    /// Both are zero if the host had the program cached.
    pub verify_time: Duration,
    pub compile_time: Duration,
}

#[derive(Clone)]
pub(crate) struct Loaded {
    /// The request that admits it.
    operation: Operation,
    body: Arc<[u8]>,
    admission: Admission,
    maps: Vec<(MapInfo, Arc<Buffer>)>,
}

/// A slot's program, and the one that it replaced.
pub(crate) struct History {
    pub current: Loaded,
    previous: Option<Loaded>,
}

fn name(map: &MapInfo) -> &str {
    std::str::from_utf8(&map.name)
        .unwrap_or_default()
        .trim_end_matches('\0')
}

fn slot_body(slot: usize) -> Vec<u8> {
    Slot {
        slot: slot as u32,
        reserved: 0,
    }
    .as_bytes()
    .to_vec()
}

fn admit(
    control: &mut Control,
    operation: Operation,
    body: &[u8],
) -> Result<(Admission, Vec<MapInfo>)> {
    let reply = control.request(operation, body)?;
    let admitted = Admitted::read(&reply, 0)
        .ok_or_else(|| Error::Unavailable("the device's reply is cut short".into()))?;
    let admission = Admission {
        digest: admitted.digest,
        instructions: admitted.instructions,
        cost: (admitted.flags & control::CONFINED == 0).then_some(admitted.cost),
        verify_time: Duration::from_micros(admitted.verify_micros.into()),
        compile_time: Duration::from_micros(admitted.compile_micros.into()),
    };
    let maps = reply[size_of::<Admitted>()..]
        .chunks(size_of::<MapInfo>())
        .take(admitted.map_count as usize);
    Ok((
        admission,
        maps.filter_map(|map| MapInfo::read(map, 0)).collect(),
    ))
}

impl Loaded {
    /// `fresh` has one bit for each map that is new.
    fn attach(&self, control: &mut Control, slot: usize, fresh: u64) -> Result<()> {
        let mut body = slot_body(slot);
        for (index, (_, buffer)) in self.maps.iter().enumerate() {
            let flags = if fresh >> index & 1 == 1 {
                control::FRESH
            } else {
                0
            };
            body.extend(
                Placement {
                    offset: buffer.offset(),
                    flags,
                }
                .as_bytes(),
            );
        }
        control.request(Operation::Attach, &body).map(drop)
    }

    /// Puts the program back in its slot, with its maps as they are.
    pub fn restore(&self, control: &mut Control, slot: usize) -> Result<()> {
        if admit(control, self.operation, &self.body)?.0.digest != self.admission.digest {
            return Err(Error::Invalid(
                "the host's registry now has another program of that name: load it afresh".into(),
            ));
        }
        self.attach(control, slot, 0)
    }

    fn map(&self, wanted: &str) -> Option<&(MapInfo, Arc<Buffer>)> {
        self.maps.iter().find(|(map, _)| name(map) == wanted)
    }
}

impl Device {
    /// Loads a protocol, or a function that sees the tenant's packets before its protocols do.
    pub fn load(&mut self, source: Source<'_>) -> Result<Program> {
        let free = self.slots.iter().position(Option::is_none);
        let slot = free.ok_or_else(|| {
            Error::Invalid(format!(
                "all {} slots hold a program: unload one",
                self.slots.len()
            ))
        })?;
        let current = self.install(slot, source)?;
        self.slots[slot] = Some(History {
            current,
            previous: None,
        });
        Ok(Program(slot))
    }

    /// Changes a program between two bursts. Its claims and queues stay, and so does each map
    /// that keeps its name. If this fails, the old program runs on.
    pub fn replace(&mut self, program: Program, source: Source<'_>) -> Result<()> {
        let previous = Some(self.history(program)?.current.clone());
        self.slots[program.0] = Some(History {
            current: self.install(program.0, source)?,
            previous,
        });
        Ok(())
    }

    /// Goes back to the program that the last [`Device::replace`], or roll-back, replaced.
    pub fn roll_back(&mut self, program: Program) -> Result<()> {
        let history = self.history(program)?;
        let current = history
            .previous
            .clone()
            .ok_or_else(|| Error::Invalid("there is no earlier program to go back to".into()))?;
        let previous = Some(history.current.clone());
        self.persist(|device| current.restore(&mut device.control, program.0))?;
        self.slots[program.0] = Some(History { current, previous });
        Ok(())
    }

    /// Removes a program with its maps and claims. Its senders' entries are no longer taken.
    pub fn unload(&mut self, program: Program) -> Result<()> {
        self.history(program)?;
        self.request(Operation::Detach, &slot_body(program.0))?;
        self.slots[program.0] = None;
        self.forget_slot(program.0 as u32);
        Ok(())
    }

    pub fn admission(&self, program: Program) -> Result<Admission> {
        Ok(self.history(program)?.current.admission)
    }

    /// A map by its name in the source. `lane` picks the copy of a per-CPU map or a ring buffer.
    /// Keys may be added and removed from here or by the program, but not by both.
    pub fn map(&self, program: Program, name: &str, lane: u32) -> Result<Map<'_>> {
        let found = self
            .history(program)?
            .current
            .map(name)
            .and_then(|(map, buffer)| {
                let copy = if map.shape.is_per_lane() {
                    lane as usize
                } else {
                    0
                };
                Map::new(
                    map.shape,
                    buffer.bytes().skip(copy * map.shape.bytes() as usize)?,
                )
            });
        found.ok_or_else(|| {
            Error::Invalid(format!(
                "the program has no writable map `{name}` on lane {lane}"
            ))
        })
    }

    pub(crate) fn history(&self, program: Program) -> Result<&History> {
        self.slots[program.0]
            .as_ref()
            .ok_or_else(|| Error::Invalid("the program has been unloaded".into()))
    }

    /// The memory that a map of a new program in `slot` takes over, if any.
    fn inherit(&self, slot: usize, new: &MapInfo) -> Result<Option<Arc<Buffer>>> {
        // These two mean something only within their own object.
        if matches!(
            new.shape.kind(),
            Some(MapKind::Constants | MapKind::Programs)
        ) {
            return Ok(None);
        }
        let is_pinned = |map: &MapInfo| map.flags & control::PINNED != 0;
        let mut namesakes = self
            .slots
            .iter()
            .flatten()
            .filter_map(|history| history.current.map(name(new)));
        let shared = namesakes.find(|(map, _)| is_pinned(map) && is_pinned(new));
        match shared.or_else(|| self.slots[slot].as_ref()?.current.map(name(new))) {
            Some((old, _)) if old.shape != new.shape => Err(Error::Invalid(
                ShapeChange {
                    name: name(new),
                    old: old.shape,
                    new: new.shape,
                }
                .to_string(),
            )),
            found => Ok(found.map(|(_, buffer)| buffer.clone())),
        }
    }

    fn install(&mut self, slot: usize, source: Source<'_>) -> Result<Loaded> {
        let (operation, program) = match source {
            Source::Object(object) => (Operation::Admit, object),
            Source::Named(name) => (Operation::AdmitByName, name.as_bytes()),
        };
        let body: Arc<[u8]> = [&slot_body(slot), program].concat().into();
        self.persist(|device| {
            let (admission, maps) = admit(&mut device.control, operation, &body)?;
            let (mut loaded, mut fresh) = (
                Loaded {
                    operation,
                    body: body.clone(),
                    admission,
                    maps: Vec::new(),
                },
                0,
            );
            for (index, map) in maps.into_iter().enumerate() {
                let (inherited, length) = (
                    device.inherit(slot, &map)?,
                    map.shape.bytes() * u64::from(map.shape.copies(device.info().lanes)),
                );
                fresh |= u64::from(inherited.is_none()) << index;
                let new = || {
                    device
                        .control
                        .arena
                        .allocate(length as usize, &format!("map `{}`", name(&map)))
                        .map(Arc::new)
                };
                loaded.maps.push((map, inherited.map_or_else(new, Ok)?));
            }
            loaded
                .attach(&mut device.control, slot, fresh)
                .map(|()| loaded)
        })
    }
}
