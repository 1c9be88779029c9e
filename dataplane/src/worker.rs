//! A worker's loop: gather packets, visit the lanes that have work, flush; and sleep when idle.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use weft_abi::Counter;

use crate::bell::Ringer;
use crate::fabric::{Fabric, Port};
use crate::lane::LaneState;
use crate::lane::network::Link;
use crate::sleep::Alarm;
use crate::switch::Switch;

/// How far, in weighted cycles, a lane may get ahead of the busy lane that has had the least.
const QUANTUM: u64 = 50_000;
/// A polled port cannot wake a worker. It naps for an eighth of the time that it has been idle,
/// within these bounds, in nanoseconds.
const NAP: (u64, u64) = (10_000, 1_000_000);

type Job = Box<dyn FnOnce(&mut Worker) + Send>;

/// Nanoseconds since the dataplane started, from the time-stamp counter.
#[derive(Clone)]
pub struct Clock {
    counter: quanta::Clock,
    origin: u64,
}

impl Clock {
    pub fn new() -> Self {
        let counter = quanta::Clock::new();
        Self {
            origin: counter.raw(),
            counter,
        }
    }

    #[inline(always)]
    fn nanoseconds(&self, cycles: u64) -> u64 {
        self.counter.delta_as_nanos(self.origin, cycles)
    }

    pub fn now(&self) -> u64 {
        self.nanoseconds(self.counter.raw())
    }
}

/// Another thread's hold on a worker.
#[derive(Clone)]
pub struct Remote {
    jobs: SyncSender<Job>,
    pub alarm: Arc<Alarm>,
}

impl Remote {
    pub fn new(alarm: Arc<Alarm>) -> (Self, Receiver<Job>) {
        let (jobs, inbox) = sync_channel(1024);
        (Self { jobs, alarm }, inbox)
    }

    /// Runs `job` on the worker, between bursts, and waits for it. A job hands back whatever it
    /// replaces, so that the freeing is not done there. Nothing if the worker has stopped.
    pub fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Worker) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, result) = sync_channel(1);
        self.jobs
            .send(Box::new(move |worker| _ = reply.send(job(worker))))
            .ok()?;
        self.alarm.announce_job();
        result.recv().ok()
    }
}

pub struct Worker {
    pub lanes: Vec<LaneState>,
    pub fabric: Fabric,
    pub switch: Arc<Switch>,
    pub jobs: Receiver<Job>,
    pub alarm: Arc<Alarm>,
    pub ringer: Ringer,
    pub clock: Clock,
    pub spin: u64,
    /// The least that any busy lane had used when the last round ended.
    pub floor: u64,
    pub stopped: bool,
}

impl Worker {
    pub fn run(mut self) {
        let mut busy_at = self.clock.now();
        while !self.stopped {
            let (busy, now) = self.round();
            if busy {
                busy_at = now;
            } else if now.saturating_sub(busy_at) < self.spin {
                std::hint::spin_loop();
            } else if self.sleep(now.saturating_sub(busy_at)) {
                busy_at = self.clock.now();
            }
        }
    }

    /// Returns whether there was work, and the time.
    fn round(&mut self) -> (bool, u64) {
        let mut busy = self.fabric.gather(&self.switch);
        if self.alarm.take_job()
            && let Ok(job) = self.jobs.try_recv()
        {
            job(self);
            busy = true;
        }
        let mut stamp = self.clock.counter.raw();
        let mut link = Link {
            fabric: &mut self.fabric,
            switch: &self.switch,
            now: self.clock.nanoseconds(stamp),
        };
        let (mut least, mut must_ring) = (u64::MAX, false);
        for (index, state) in self.lanes.iter_mut().enumerate() {
            state.open_arena();
            let ready = state.ready_queues();
            let has_work = ready != 0
                || !link.fabric.inboxes[index].frames.is_empty()
                || state.next_due().is_some_and(|due| due <= link.now);
            if !has_work {
                must_ring |= state.may_need_ringing();
                continue;
            }
            // Time spent idle is not saved up.
            state.used = state.used.max(self.floor);
            if state.used - self.floor <= QUANTUM {
                state.visit(&mut link, index, ready);
                let started = std::mem::replace(&mut stamp, self.clock.counter.raw());
                let cycles = stamp.saturating_sub(started);
                state.lane.counters.add(Counter::Cycles, cycles);
                state.used += cycles.saturating_mul(state.scale) >> 16;
                link.now = self.clock.nanoseconds(stamp);
            }
            least = least.min(state.used);
            must_ring |= state.may_need_ringing();
        }
        let now = link.now;
        if least != u64::MAX {
            (self.floor, busy) = (least, true);
        }
        if busy {
            self.fabric.flush();
        }
        if must_ring {
            self.ring_guests();
        }
        (busy, now)
    }

    fn ring_guests(&mut self) {
        fence(SeqCst);
        for state in self
            .lanes
            .iter_mut()
            .filter(|state| state.may_need_ringing())
        {
            state.open_arena();
            state.ring(&mut self.ringer);
        }
    }

    fn announce(&mut self, asleep: bool) {
        self.alarm.set_asleep(asleep);
        self.lanes
            .iter()
            .for_each(|state| state.set_host_sleeps(asleep));
    }

    /// Returns true if work turned up instead.
    fn sleep(&mut self, idle: u64) -> bool {
        self.announce(true);
        fence(SeqCst);
        let (busy, now) = self.round();
        if !busy {
            let polls = self
                .fabric
                .ports
                .iter()
                .any(|port| matches!(port, Port::Own(_)));
            let due = self
                .lanes
                .iter_mut()
                .filter_map(LaneState::next_due)
                .map(|due| due.saturating_sub(now));
            let most = due
                .chain(polls.then(|| (idle / 8).clamp(NAP.0, NAP.1)))
                .min();
            self.alarm.sleep(most.map(Duration::from_nanos));
        }
        self.announce(false);
        busy
    }
}
