//! One tenant's stages, and the replicas that have joined them.

use std::collections::HashMap;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use log::Level;
use weft_abi::Plain;
use weft_abi::control::Status;
use weft_abi::stage::{Join, MAGIC, MAX_SEATS, Seating};
use weft_dataplane::{Bells, Dismissal, Memory, Owner, PreparedChains, Seat};
use weft_observe::status as shown;

use super::area::Area;
use crate::config::{self, Function, OnFailure, suggest};
use crate::device::Budget;
use crate::lock;
use crate::operator::Rig;
use crate::throttle::Throttle;

/// How long a change waits for the packets that are at stages, and for the processes of a group
/// that has been given a new area.
const DRAINING: Duration = Duration::from_secs(2);
const REJOINING: Duration = Duration::from_millis(500);

type Refusal = (Status, String);

pub struct Crew {
    lanes: weft_dataplane::Tenant,
    /// The shape of an area, without its seats.
    shape: Seating,
    /// All of its callers share it, so that none can flood the log by coming back.
    pub log: Arc<Throttle>,
    state: Mutex<State>,
    joined: Condvar,
}

#[derive(Default)]
struct State {
    stages: Vec<Function>,
    /// By the groups' names. A group has none until a process joins it.
    areas: HashMap<String, Arc<Area>>,
    members: Vec<Member>,
}

struct Member {
    seat: Arc<Seat>,
    group: String,
    /// It is a process, with a seat in the group's area.
    shares_area: bool,
    connection: Arc<UnixStream>,
    is_reported: bool,
}

/// Whoever is at the other end of a connection to a group's socket.
pub struct Caller {
    pub crew: Arc<Crew>,
    pub group: String,
    pub connection: Arc<UnixStream>,
    /// All of the group's callers share it.
    pub budget: Arc<Budget>,
}

/// Dropping it gives up the seat.
pub struct Membership {
    crew: Arc<Crew>,
    pub seat: Arc<Seat>,
}

impl State {
    fn stage(&self, group: &str, name: &str) -> Option<&Function> {
        let mut stages = self.stages.iter();
        stages.find(|stage| stage.name == name && stage.stage.as_deref() == Some(group))
    }

    fn working(&self) -> impl Iterator<Item = &Member> {
        let members = self.members.iter();
        members.filter(|member| member.seat.dismissal().is_none())
    }

    /// The stage's name, and the replica that the caller is to be.
    fn vacancy(&self, group: &str, request: &[u8]) -> Result<(String, u32), Refusal> {
        let join = Join::read(request, 0)
            .filter(|join| join.magic == MAGIC && request.len() == size_of::<Join>())
            .ok_or((Status::Malformed, "the request is not a Join".to_owned()))?;
        let name = String::from_utf8_lossy(&join.name);
        let name = name.trim_end_matches('\0');
        let Some(stage) = self.stage(group, name) else {
            let own = (self.stages.iter()).filter(|it| it.stage.as_deref() == Some(group));
            let advice = suggest(name, own.map(|stage| stage.name.as_str()));
            let message = format!("the group `{group}` has no stage {name:?}: {advice}");
            return Err((Status::Invalid, message));
        };
        let is_free = |&replica: &u32| {
            let mut seats = self.members.iter().map(|member| &member.seat);
            replica < stage.replicas()
                && !seats.any(|seat| seat.stage == name && seat.seating.replica == replica)
        };
        let mut wishes = [join.replica].into_iter().chain(0..stage.replicas());
        let replica = wishes.find(is_free).ok_or_else(|| {
            let message =
                format!("every replica of `{name}` has joined: stop one, or raise `replicas`");
            (Status::Refused, message)
        })?;
        Ok((name.into(), replica))
    }
}

impl Crew {
    pub fn new(tenant: &config::Tenant, lanes: weft_dataplane::Tenant, max_packet: u32) -> Self {
        Self {
            lanes,
            shape: Seating {
                channels: 2 * tenant.lanes as u32,
                max_packet,
                ..Seating::default()
            },
            log: Throttle::new(&tenant.name).into(),
            state: Mutex::default(),
            joined: Condvar::new(),
        }
    }

    /// Puts a rig's chains and stages in force. Packets wait at the entrances meanwhile.
    pub fn enforce(&self, rig: &Rig, chains: PreparedChains) {
        if rig.stages.is_empty() && lock(&self.state).stages.is_empty() {
            return self.lanes.set_chains(Owner::Operator, chains);
        }
        self.lanes.drain_stages(DRAINING);
        let stations = rig.chains.each_ref().map(|it| it.stations(&rig.stages));
        self.lanes.set_stations(stations);
        self.lanes.set_chains(Owner::Operator, chains);
        self.regroup(&rig.stages);
        self.lanes.open_stages();
    }

    /// A process that loses its seat still has the area mapped, so its group moves to a new one.
    fn regroup(&self, stages: &[Function]) {
        let mut state = lock(&self.state);
        let old = std::mem::replace(&mut state.stages, stages.to_vec());
        let keeps = |state: &State, group: &str, name: &str, replicas: u32| {
            (state.stage(group, name)).is_some_and(|new| new.replicas() >= replicas)
        };
        for stage in &old {
            let group = stage.stage.as_deref().unwrap_or_default();
            let is_as_open = |new: &Function| new.access() == stage.access();
            if !keeps(&state, group, &stage.name, stage.replicas())
                || !state.stage(group, &stage.name).is_some_and(is_as_open)
            {
                state.areas.remove(group);
            }
        }
        let mut expected = 0;
        for member in std::mem::take(&mut state.members) {
            let Member { seat, group, .. } = &member;
            let stays = keeps(&state, group, &seat.stage, seat.seating.replica + 1);
            expected += usize::from(stays && seat.dismissal().is_none());
            if stays && (!member.shares_area || state.areas.contains_key(group)) {
                state.members.push(member);
            } else {
                self.lanes.unseat(seat);
                let _ = member.connection.shutdown(Shutdown::Both);
            }
        }
        let is_short = |state: &mut State| state.working().count() < expected;
        drop(self.joined.wait_timeout_while(state, REJOINING, is_short));
    }

    pub fn describe(&self) -> Vec<shown::Stage> {
        let state = lock(&self.state);
        let describe = |stage: &Function| {
            let own = state.working().filter(|it| it.seat.stage == stage.name);
            shown::Stage {
                name: stage.name.clone(),
                group: stage.stage.clone().unwrap_or_default(),
                replicas: stage.replicas(),
                working: own.count() as u32,
                fails_open: stage.on_failure == Some(OnFailure::Open),
            }
        };
        state.stages.iter().map(describe).collect()
    }

    /// Logs the replicas that the workers have given up on since the last call.
    pub fn report(&self) {
        let mut state = lock(&self.state);
        let State {
            stages, members, ..
        } = &mut *state;
        for member in members.iter_mut().filter(|member| !member.is_reported) {
            let what = match member.seat.dismissal() {
                Some(Dismissal::Stalled) => "has stalled: mend it, or raise `timeout_ms`",
                Some(Dismissal::Corrupt) => "has written an impossible count or length: mend it",
                Some(Dismissal::Gone) => "has left",
                None => continue,
            };
            let mut stage = stages.iter().filter(|it| it.name == member.seat.stage);
            let policy = match stage.next().and_then(|stage| stage.on_failure) {
                Some(OnFailure::Open) => "open",
                _ => "closed",
            };
            let what = format_args!("{what} (it fails {policy})");
            self.tell(Level::Warn, &member.seat, what);
            member.is_reported = true;
        }
    }

    fn tell(&self, level: Level, seat: &Seat, what: impl std::fmt::Display) {
        let (name, replica) = (&seat.stage, seat.seating.replica);
        let line = format_args!("replica {replica} of stage `{name}` {what}");
        self.log.log(level, line);
    }
}

impl Caller {
    /// Seats a process in the group's area.
    pub fn join(&self, request: &[u8], bells: Bells) -> Result<(Membership, Arc<Area>), Refusal> {
        let mut state = lock(&self.crew.state);
        let (name, replica) = state.vacancy(&self.group, request)?;
        let is_free = |&seat: &u32| {
            let mut sharers = state.members.iter().filter(|it| it.shares_area);
            !sharers.any(|it| it.group == self.group && it.seat.seating.seat == seat)
        };
        let seats = MAX_SEATS as u32;
        let seating = Seating {
            replica,
            seat: (0..seats).find(is_free).ok_or_else(|| broken("no seat"))?,
            seats,
            ..self.crew.shape
        };
        let area = match state.areas.get(&self.group) {
            Some(area) => area.clone(),
            None => Arc::new(Area::new(seating.area_size()).map_err(broken)?),
        };
        state.areas.insert(self.group.clone(), area.clone());
        let seat = Seat::new(&name, seating, &area.memory, bells);
        let seat = seat.ok_or_else(|| broken("no room"))?;
        Ok((self.sit(&mut state, seat, true)?, area))
    }

    /// Seats a VM, alone, in its arena.
    pub fn join_in(
        &self,
        arena: &Memory,
        request: &[u8],
        bells: Bells,
    ) -> Result<Membership, Refusal> {
        let mut state = lock(&self.crew.state);
        let (name, replica) = state.vacancy(&self.group, request)?;
        let seating = Seating {
            replica,
            seats: 1,
            ..self.crew.shape
        };
        let seat = Seat::new(&name, seating, arena, bells).ok_or_else(|| {
            let needed = seating.area_size();
            let message = format!("this stage needs an arena of {needed} bytes: ask for one");
            (Status::Invalid, message)
        })?;
        self.sit(&mut state, seat, false)
    }

    fn sit(
        &self,
        state: &mut State,
        seat: Arc<Seat>,
        shares_area: bool,
    ) -> Result<Membership, Refusal> {
        let crew = self.crew.clone();
        crew.lanes.seat(&seat).map_err(broken)?;
        crew.tell(Level::Info, &seat, "has joined");
        state.members.push(Member {
            seat: seat.clone(),
            group: self.group.clone(),
            shares_area,
            connection: self.connection.clone(),
            is_reported: false,
        });
        crew.joined.notify_all();
        Ok(Membership { crew, seat })
    }
}

pub fn broken(cause: impl std::fmt::Display) -> Refusal {
    let message = format!("the host cannot seat the stage ({cause}): tell the operator");
    (Status::Refused, message)
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.crew.lanes.unseat(&self.seat);
        self.crew.report();
        let members = &mut lock(&self.crew.state).members;
        members.retain(|member| !Arc::ptr_eq(&member.seat, &self.seat));
    }
}
