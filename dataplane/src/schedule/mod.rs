//! Decides which lanes a round visits, and charges them.
//!
//! Each lane's cycles are divided by its weight. A lane that keeps up with its work is visited as
//! soon as it has some. Those with a backlog share one slice of each round, or as
//! much as the others took, and none may get more than a quantum ahead of the one that has had the
//! least.

pub mod account;
pub mod agenda;

use weft_abi::Counter;

use self::account::SLICE;
use self::agenda::{Agenda, Lanes};
use crate::clock::Clock;
use crate::inbox::Inboxes;
use crate::lane::LaneState;
use crate::lane::network::Link;

/// How far a lane may get ahead of the waiting lane that has had the least.
const QUANTUM: u64 = SLICE << 8;
/// What each waiting lane adds to a round, so that passing over many is a small part of it.
const PASSING_OVER: u64 = 1000;
/// How long, in nanoseconds, a lane is looked at in every round after its last work.
const LINGER: u64 = 20_000;
/// While lanes with priority wait, the others get one round in so many.
const SPARED_ROUND: u64 = 10;

#[derive(Default)]
pub struct Scheduler {
    pub agenda: Agenda,
    /// For the ordinary lanes and those with priority, the least that any waiting one has used.
    floors: [u64; 2],
    /// And the cycles that their backlogs may take in the next round, if that is more than usual.
    budgets: [u64; 2],
    rounds: u64,
    pub takes_turns: bool,
    /// The lanes whose guests may need waking.
    pub to_ring: Vec<usize>,
    /// How many lanes had a backlog when the last round ended.
    pub backlogged: usize,
    /// What the ports have lately cost for a frame, in 16ths of a cycle.
    port_price: u64,
}

/// One round's progress.
pub struct Round<'r> {
    pub link: Link<'r>,
    pub clock: &'r Clock,
    /// The cycle counter when the last visit ended.
    pub stamp: u64,
    pub is_busy: bool,
}

/// A round's progress through the lanes of one class.
struct Pass {
    floor: u64,
    /// The cycles that backlogs may still take, and may take in the next round.
    budget: u64,
    next_budget: u64,
    /// The least used by a lane that waits, and by one that was visited.
    least_waiting: u64,
    least_visited: u64,
}

/// Asks for the frames of the lane at `place` in the list, and for the state of the one after it.
#[inline(always)]
fn prefetch(lanes: &Lanes, inboxes: &Inboxes, place: usize) {
    if let Some(&[next, later, ..]) = inboxes.awake.get(place..)
        && let Some(Some(state)) = lanes.get(later)
    {
        state.prefetch();
        inboxes[later].prefetch_list();
        inboxes[next].prefetch_frames();
    }
}

impl Scheduler {
    /// Follows what the ports cost. One sample can move the price only a little, since the thread
    /// may have been preempted.
    #[inline(always)]
    pub fn note_port_cost(&mut self, cycles: u64, frames: u64) {
        if let Some(sample) = (cycles << 4).checked_div(frames) {
            let sample = sample.min(2 * self.port_price + 256);
            self.port_price = (7 * self.port_price + sample) / 8;
        }
    }

    /// A lane that comes from another worker has used neither more nor less than these.
    pub fn welcome(&self, state: &mut LaneState) {
        state.account.used = self.floors[usize::from(state.account.has_priority)];
    }

    #[inline(always)]
    pub fn serve(&mut self, lanes: &mut Lanes, round: &mut Round<'_>) {
        (self.rounds, self.backlogged) = (self.rounds + 1, 0);
        let first = usize::from(self.agenda.has_urgent());
        for class in (0..=first).rev() {
            if self.backlogged == 0 || self.rounds.is_multiple_of(SPARED_ROUND) {
                self.serve_class(lanes, round, class);
            }
        }
    }

    #[inline(always)]
    fn serve_class(&mut self, lanes: &mut Lanes, round: &mut Round<'_>, class: usize) {
        let mut pass = Pass {
            floor: self.floors[class],
            budget: self.budgets[class].max(SLICE / 2),
            next_budget: 0,
            least_waiting: u64::MAX,
            least_visited: u64::MAX,
        };
        // Visits wake more lanes, which join the end of the list.
        let (mut place, mut kept) = (0, 0);
        while let Some(&lane) = round.link.fabric.inboxes.awake.get(place) {
            place += 1;
            prefetch(lanes, &round.link.fabric.inboxes, place);
            let stays = match lanes.get_mut(lane).and_then(Option::as_deref_mut) {
                None => false,
                Some(state) if usize::from(state.account.has_priority) != class => true,
                Some(state) => self.consider(state, lane, round, &mut pass),
            };
            let inboxes = &mut round.link.fabric.inboxes;
            match stays {
                true => (inboxes.awake[kept], kept) = (lane, kept + 1),
                false => inboxes.rest(lane),
            }
        }
        round.link.fabric.inboxes.awake.truncate(kept);
        self.budgets[class] = pass.next_budget;
        let mut least = [pass.least_waiting, pass.least_visited].into_iter();
        self.floors[class] = least.find(|&used| used < u64::MAX).unwrap_or(pass.floor);
    }

    /// Visits a lane if it has work and it is its turn. Returns whether it stays awake.
    #[inline(always)]
    fn consider(
        &mut self,
        state: &mut LaneState,
        lane: usize,
        round: &mut Round<'_>,
        pass: &mut Pass,
    ) -> bool {
        let (was_backlogged, is_pressed) = (
            state.account.is_backlogged,
            round.link.fabric.inboxes.take_pressure(lane),
        );
        if !was_backlogged || pass.budget > 0 || is_pressed || self.takes_turns {
            let ready = match state.find_work(&round.link, lane) {
                Ok(ready) => ready,
                Err(due) => {
                    self.agenda.set_due(lane, due);
                    state.account.is_backlogged = false;
                    return round.link.now < state.account.worked_at + LINGER;
                }
            };
            let account = &mut state.account;
            // Time spent idle is not saved up.
            account.used = account.used.max(pass.floor);
            let lead = account.used - pass.floor;
            if is_pressed && account.overdraw(lead) || lead <= QUANTUM || self.takes_turns {
                let cycles = self.visit(state, round, lane, ready);
                match was_backlogged {
                    true => pass.budget = pass.budget.saturating_sub(cycles),
                    false => pass.next_budget += cycles,
                }
                pass.least_visited = pass.least_visited.min(state.account.used);
            } else {
                account.is_backlogged = true;
            }
            round.is_busy = true;
        }
        if state.account.is_backlogged {
            pass.least_waiting = pass.least_waiting.min(state.account.used);
            pass.next_budget += PASSING_OVER;
            self.backlogged += 1;
        }
        true
    }

    /// Returns the cycles that it took.
    #[inline(always)]
    fn visit(
        &mut self,
        state: &mut LaneState,
        round: &mut Round<'_>,
        lane: usize,
        ready: u64,
    ) -> u64 {
        if std::mem::take(&mut state.account.is_told) {
            state.set_host_sleeps(false);
            self.agenda.untold.push(lane);
        }
        let link = &mut round.link;
        let sent = link.fabric.sent_to_ports;
        link.fabric.visiting = Some(lane);
        let (mut bill, [taken, refused]) = state.visit(link, lane, ready);
        link.fabric.visiting = None;
        let started = std::mem::replace(&mut round.stamp, round.clock.cycles());
        link.now = round.clock.time_of(round.stamp);
        bill.cycles = round.stamp.saturating_sub(started);
        bill.port_cycles = ((taken + link.fabric.sent_to_ports - sent) * self.port_price) >> 4;
        bill.refusal_cycles = (refused * self.port_price) >> 4;

        let is_held = state.account.settle(&bill, link.now);
        let counters = &mut state.lane.counters;
        counters.add(
            Counter::Cycles,
            bill.cycles + bill.port_cycles + bill.refusal_cycles,
        );
        if is_held {
            counters.add(Counter::Throttled, 1);
        }
        let has_more = bill.items >= state.account.burst.min(64) as u64 || bill.cycles > SLICE / 2;
        state.account.is_backlogged = has_more && state.find_work(link, lane).is_ok();
        state.account.worked_at = link.now;
        if !self.takes_turns {
            state.account.fit_burst(&bill);
        }
        if state.may_need_ringing() {
            self.to_ring.push(lane);
        }
        bill.cycles
    }
}
