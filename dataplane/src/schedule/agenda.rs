//! Finds the lanes that have work which no packet announces: a guest's queue, or a timer.
//!
//! Looking at hundreds of idle lanes in every round would cost more than the packets. So lanes
//! rest, and the worker looks at a few of those for each microsecond that passes.

use crate::inbox::Inboxes;
use crate::lane::LaneState;

/// A busy worker looks at one resting lane for each so many nanoseconds, and never at fewer than
/// the first of `LOOKS`. An idle one looks at the second.
const LOOK_EVERY: u64 = 512;
const LOOKS: (usize, usize) = (2, 32);

pub type Lanes = Vec<Option<Box<LaneState>>>;

#[derive(Default)]
pub struct Agenda {
    /// The lanes whose guests can fill a queue; those with priority; and the next to look at.
    watched: Vec<usize>,
    urgent: Vec<usize>,
    cursor: usize,
    /// For each lane, when it next has work; and no later than the first of those.
    dues: Vec<u64>,
    earliest: u64,
    /// The lanes whose guests think that the worker is awake.
    pub untold: Vec<usize>,
}

impl Agenda {
    /// Must follow any change to a lane, and its coming or going.
    pub fn review(&mut self, lanes: &mut Lanes, lane: usize, inboxes: &mut Inboxes) {
        self.dues.resize(lanes.len(), u64::MAX);
        self.dues[lane] = u64::MAX;
        let state = lanes[lane].as_deref_mut();
        let is_watched = state
            .as_ref()
            .is_some_and(|state| state.has_queues() || state.stages.is_some());
        let is_urgent = state
            .as_ref()
            .is_some_and(|state| state.account.has_priority);
        for (list, belongs) in [
            (&mut self.watched, is_watched),
            (&mut self.urgent, is_urgent),
            (&mut self.untold, state.is_some()),
        ] {
            list.retain(|&other| other != lane);
            list.reserve(self.dues.len() - list.len());
            list.extend(belongs.then_some(lane));
        }
        if let Some(state) = state {
            state.account.is_told = false;
            inboxes.wake(lane);
        }
    }

    #[inline(always)]
    pub fn has_urgent(&self) -> bool {
        !self.urgent.is_empty()
    }

    #[inline(always)]
    pub fn set_due(&mut self, lane: usize, due: u64) {
        self.dues[lane] = due;
        self.earliest = self.earliest.min(due);
    }

    pub fn earliest(&mut self) -> u64 {
        self.earliest = self.dues.iter().copied().min().unwrap_or(u64::MAX);
        self.earliest
    }

    /// Wakes lanes that have work. `busy_for` is how long the last round took, if it had any.
    #[inline(always)]
    pub fn look_around(
        &mut self,
        lanes: &Lanes,
        inboxes: &mut Inboxes,
        now: u64,
        busy_for: Option<u64>,
    ) {
        if now >= self.earliest {
            for (lane, due) in self
                .dues
                .iter_mut()
                .enumerate()
                .filter(|(_, due)| **due <= now)
            {
                *due = u64::MAX;
                inboxes.wake(lane);
            }
            self.earliest();
        }
        self.urgent.iter().for_each(|&lane| inboxes.wake(lane));
        let count = busy_for.map_or(LOOKS.1, |time| LOOKS.0.max((time / LOOK_EVERY) as usize));
        for _ in 0..count.min(self.watched.len()) {
            self.cursor = if self.cursor + 1 < self.watched.len() {
                self.cursor + 1
            } else {
                0
            };
            let lane = self.watched[self.cursor];
            if !inboxes.is_awake(lane)
                && let Some(state) = &lanes[lane]
            {
                state.open_arena();
                if state.ready_queues() != 0
                    || state.stages.as_ref().is_some_and(|it| it.has_returns())
                {
                    inboxes.wake(lane);
                }
            }
        }
    }
}
