//! Changes one tenant's lanes from another thread. Each change is in force when its call returns.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use weft_abi::Counters;
use weft_abi::control::{INBOUND, QueueSetup};
use weft_abi::queue::{CLOCK_AT, LANE_PAGE, MAX_QUEUES};
use weft_runtime::Trace;
use weft_runtime::queue::{Consumer, Producer, QueueError, Ring};

use crate::claims::Claims;
use crate::health::Health;
use crate::lane::LaneState;
use crate::lane::guest::{Bells, Guest, Programs};
use crate::nic::{GuestMac, Nic, NicSetup};
use crate::program::{Attached, Code, Memory};
use crate::worker::{Clock, Remote};

/// The tenant's clock stays below this, so that nothing that is added to it overflows.
const MAX_CLOCK: u64 = 1 << 62;

/// Whose slots a program is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Operator,
    Guest,
}

#[derive(Clone)]
pub struct Tenant {
    /// Its place in the switch.
    pub(crate) member: usize,
    /// Each lane's worker, and its place there.
    pub(crate) lanes: Vec<(Remote, usize)>,
    pub(crate) health: Arc<Health>,
    pub(crate) clock: Clock,
    pub(crate) guest_mac: Arc<GuestMac>,
}

fn programs(state: &mut LaneState, side: Side) -> &mut Programs {
    match side {
        Side::Operator => &mut state.operator,
        Side::Guest => &mut state.guest.programs,
    }
}

impl Tenant {
    fn on<T: Send + 'static>(
        &self,
        lane: usize,
        job: impl FnOnce(&mut LaneState) -> T + Send + 'static,
    ) -> Option<T> {
        let &(ref remote, index) = self.lanes.get(lane)?;
        let member = self.member;
        remote.call(move |worker| {
            let state = &mut worker.lanes[index];
            state.open_arena();
            let result = job(state);
            state.recount();
            if lane == 0 {
                worker.switch.members[member].set_serving(state.serving());
            }
            result
        })
    }

    fn on_each<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut LaneState) -> T + Clone + Send + 'static,
    ) -> Vec<T> {
        (0..self.lanes.len())
            .filter_map(|lane| self.on(lane, job.clone()))
            .collect()
    }

    /// Runs `job` on a lane's worker, between bursts.
    pub fn between_bursts<T: Send + 'static>(
        &self,
        lane: usize,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        self.on(lane, |_| job())
    }

    /// Forgets all that the guest has set up, and starts again with `arena`. The workers do not
    /// touch the old arena again, nor the new one before [`Tenant::start`].
    pub fn reset(&self, arena: Option<&Memory>) {
        self.replace_guest(|_| Guest {
            arena: arena.cloned(),
            ..Guest::default()
        });
    }

    /// Has the workers serve these rings of a virtio-net device, in the place of any others. Rings
    /// that were served before lose no frame.
    pub fn set_nic(&self, setup: &NicSetup) {
        self.replace_guest(|lane| Guest {
            nic: Some(Nic::new(setup, (lane, self.lanes.len()), &self.guest_mac)),
            ..Guest::default()
        });
    }

    fn replace_guest(&self, next: impl Fn(usize) -> Guest) {
        for (lane, (remote, _)) in self.lanes.iter().enumerate() {
            let next = next(lane);
            let kicks: Vec<_> = next.kicks().cloned().collect();
            kicks.iter().for_each(|kick| _ = remote.alarm.listen(kick));
            let old = self.on(lane, move |state| {
                let old = state.guest.replace(next, &mut state.lane);
                if let Some(nic) = &mut state.guest.nic {
                    nic.resume();
                    state.network.must_announce |= lane == 0 && old.nic.is_none();
                }
                old
            });
            for kick in old.iter().flat_map(Guest::kicks) {
                if !kicks.iter().any(|kept| Arc::ptr_eq(kept, kick)) {
                    remote.alarm.ignore(kick);
                }
            }
        }
    }

    /// Lets the guest's programs run. Their clock goes on from `clock`, or from what they last saw.
    pub fn start(&self, bells: Bells, clock: u64) -> io::Result<()> {
        let seen = self.on_each(|state| {
            state
                .lane
                .arena
                .read::<u64>(state.lane.index as usize * LANE_PAGE + CLOCK_AT)
        });
        let now = self.clock.now();
        let offset = seen
            .into_iter()
            .flatten()
            .fold(clock, u64::max)
            .clamp(1, MAX_CLOCK) as i64
            - now as i64;
        let (kick, call) = (Arc::new(bells.kick), bells.call.map(Arc::new));
        let listening = self
            .lanes
            .iter()
            .try_for_each(|(remote, _)| remote.alarm.listen(&kick));
        if listening.is_err() {
            self.lanes
                .iter()
                .for_each(|(remote, _)| remote.alarm.ignore(&kick));
            return listening;
        }
        self.on_each(move |state| {
            (state.guest.kick, state.guest.call) = (Some(kick), call);
            state.guest.clock_offset = offset;
            state.network.must_announce = state.lane.index == 0;
        });
        Ok(())
    }

    /// Changes the eventfd that wakes the guest, as a hypervisor does when it masks an interrupt.
    pub fn set_call(&self, call: Option<Arc<OwnedFd>>) {
        self.on_each(move |state| std::mem::replace(&mut state.guest.call, call));
    }

    /// Puts code in a slot, in the place of what was there, with no packet lost or reordered.
    /// `maps` holds every lane's copy of each map. Nothing changes if one of them does not fit.
    pub fn attach(&self, side: Side, slot: usize, code: &Arc<Code>, maps: &[Memory]) -> Option<()> {
        (slot < weft_abi::MAX_SLOTS).then_some(())?;
        let all: Option<Vec<_>> = (0..self.lanes.len())
            .map(|lane| Attached::new(code, maps, lane))
            .collect();
        for (lane, mut new) in all?.into_iter().enumerate() {
            self.on(lane, move |state| {
                let place = &mut programs(state, side)[slot];
                place.iter_mut().for_each(|old| new.succeed(old));
                place.replace(new)
            });
        }
        Some(())
    }

    /// Empties a slot. A guest's outbound queues go with it.
    pub fn detach(&self, side: Side, slot: usize) {
        self.on_each(move |state| {
            let guest = &mut state.guest;
            for queue in (0..MAX_QUEUES)
                .filter(|&queue| side == Side::Guest && usize::from(guest.consumers[queue]) == slot)
            {
                guest.outbound &= !(1 << queue);
                state.lane.outbound[queue] = Consumer::default();
            }
            programs(state, side).get_mut(slot)?.take()
        });
    }

    pub fn set_claims(&self, claims: &Claims) {
        let claims = Arc::new(claims.clone());
        self.on_each(move |state| std::mem::replace(&mut state.guest.claims, claims));
    }

    /// Opens a queue in the arena, or closes one. It is `Closed` if it does not fit there.
    pub fn set_queue(&self, setup: QueueSetup) -> Result<(), QueueError> {
        let (lane, index) = (setup.lane as usize, setup.index as usize);
        let arena = self
            .on(lane, |state| state.guest.arena.clone())
            .flatten()
            .filter(|_| index < MAX_QUEUES)
            .ok_or(QueueError::Closed)?;
        // SAFETY: the ring goes only to a lane that holds this same arena.
        let bytes = unsafe { arena.unbounded() };
        let ring = (setup.capacity > 0)
            .then(|| {
                Ring::new(bytes, setup.offset as usize, setup.capacity).ok_or(QueueError::Closed)
            })
            .transpose()?;
        let is_same = move |state: &LaneState| {
            state.lane.arena.start() == arena.bytes().start()
                && state.lane.arena.len() == arena.bytes().len()
        };
        if setup.direction == INBOUND {
            let producer = ring.map(Producer::resume).transpose()?.unwrap_or_default();
            self.on(lane, move |state| {
                is_same(state).then(|| state.lane.inbound[index] = producer)
            });
        } else {
            let consumer = ring.map(Consumer::resume).transpose()?.unwrap_or_default();
            self.on(lane, move |state| {
                is_same(state).then(|| state.lane.outbound[index] = consumer)?;
                state.guest.consumers[index] = setup.slot as u8;
                state.guest.outbound =
                    state.guest.outbound & !(1 << index) | u64::from(ring.is_some()) << index;
                Some(())
            });
        }
        Ok(())
    }

    /// Each lane's counters. They run on from one guest to the next.
    pub fn counters(&self) -> Vec<Counters> {
        self.on_each(|state| state.lane.counters)
    }

    /// What the tenant's programs have printed, if a worker has called about this tenant.
    pub fn take_news(&self) -> Option<Vec<Trace>> {
        self.health
            .take_call()
            .then(|| self.on_each(|state| std::mem::take(&mut state.lane.trace)))
    }

    /// True if the guest's programs were stopped for faulting too often.
    pub fn is_quarantined(&self) -> bool {
        self.health.is_quarantined()
    }

    pub fn release(&self) {
        self.health.release();
        self.on_each(|_| ());
    }
}
