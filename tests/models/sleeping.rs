//! Nobody sleeps on work without being woken.
//!
//! Each side says or does its part, fences, and then looks at the other's. The flags' functions are
//! the product's own. Three fences lie in functions too large to copy, so the models have each only
//! if the product's text has it between the same two steps.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

use loom::sync::atomic::{AtomicBool, AtomicUsize};
use loom::thread;
use weft_abi::queue::{HOST_SLEEPS_AT, LANE_PAGE};

use crate::Barrier::{self, AlarmWakes, GuestKicks, GuestSleeps, WorkerRings, WorkerSleeps};
use crate::queue::{Consumer, Producer, Ring};
use crate::{Shared, holds_only_with, memory};

const DEVICE: &str = include_str!("../../guest-driver/src/device.rs");
const WORKER: &str = include_str!("../../dataplane/src/worker.rs");

impl Barrier {
    fn fence(self, ordering: Ordering) {
        if self.stands() {
            loom::sync::atomic::fence(ordering);
        }
    }

    fn fence_as_in(self, source: &str, after: &str, before: &str) {
        let rest = source.split_once(after).map(|parts| parts.1);
        let between = rest.and_then(|rest| Some(rest.split_once(before)?.0));
        let between = between.unwrap_or_else(|| panic!("no `{after}` before `{before}`"));
        if between.contains("fence(SeqCst);") {
            self.fence(SeqCst);
        }
    }
}

/// The product's `Alarm`, with a bell that only remembers.
mod alarm {
    use super::*;

    #[derive(Default)]
    pub struct Bell(pub std::cell::Cell<bool>);

    impl Bell {
        fn write(&self, _: u64) -> bool {
            self.0.replace(true)
        }
    }

    #[derive(Default)]
    pub struct Alarm {
        asleep: AtomicBool,
        jobs: AtomicUsize,
        pub bell: Bell,
    }

    fn fence(ordering: Ordering) {
        AlarmWakes.fence(ordering);
    }

    include!(concat!(env!("OUT_DIR"), "/alarm.rs"));
}

struct Lane<'a> {
    arena: Shared<'a>,
    index: u32,
}

struct Sender<'a> {
    memory: Lane<'a>,
    lanes: [(); 1],
    unflushed: u64,
}

fn fence(ordering: Ordering) {
    GuestKicks.fence(ordering);
}

include!(concat!(env!("OUT_DIR"), "/lane.rs"));
include!(concat!(env!("OUT_DIR"), "/sender.rs"));

fn guest_sleeps(ring: Ring<'_>, is_ready: impl FnOnce() -> bool) -> bool {
    ring.set_guest_sleeps(true);
    GuestSleeps.fence_as_in(DEVICE, "set_sleeps(true)", "is_ready()");
    !is_ready()
}

fn worker_rings(ring: Ring<'_>) -> bool {
    WorkerRings.fence_as_in(WORKER, "fn ring_guests(", ".ring(");
    ring.take_guest_sleeps()
}

/// It has told both its guests and the other threads.
fn worker_fences() {
    WorkerSleeps.fence_as_in(WORKER, "set_host_sleeps(true)", "self.round()");
}

#[test]
fn a_guest_that_sleeps_for_an_entry_is_rung() {
    holds_only_with(&[GuestSleeps, WorkerRings], || {
        let (_, ring) = memory::arena();
        let (mut producer, consumer) = (Producer::resume(ring).unwrap(), Consumer::resume(ring));
        let guest = thread::spawn(move || guest_sleeps(ring, || consumer.unwrap().is_ready()));
        producer.push(8, |entry| entry.fill(1)).unwrap();
        let rings = worker_rings(ring);
        assert!(!guest.join().unwrap() || rings, "broken: a lost wake-up");
    });
}

#[test]
fn a_guest_that_sleeps_for_room_is_rung() {
    holds_only_with(&[GuestSleeps, WorkerRings], || {
        let (_, ring) = memory::arena();
        let mut producer = Producer::resume(ring).unwrap();
        let mut consumer = Consumer::resume(ring).unwrap();
        producer.push(600, |entry| entry.fill(1)).unwrap();
        let guest = thread::spawn(move || guest_sleeps(ring, || producer.check_room(600).is_ok()));
        consumer.advance(consumer.peek().unwrap().unwrap());
        consumer.release();
        let rings = worker_rings(ring);
        assert!(!guest.join().unwrap() || rings, "broken: a lost wake-up");
    });
}

#[test]
fn a_worker_that_sleeps_is_kicked_by_its_guest() {
    holds_only_with(&[WorkerSleeps, GuestKicks], || {
        let (arena, ring) = memory::arena();
        let (mut producer, consumer) = (Producer::resume(ring).unwrap(), Consumer::resume(ring));
        let worker = thread::spawn(move || {
            Lane::set_host_sleeps(&Lane { arena, index: 0 }, true);
            worker_fences();
            !consumer.unwrap().is_ready()
        });
        producer.push(8, |entry| entry.fill(1)).unwrap();
        let mut sender = Sender {
            memory: Lane { arena, index: 0 },
            lanes: [()],
            unflushed: 1,
        };
        let kicks = sender.must_kick();
        assert!(!worker.join().unwrap() || kicks, "broken: a lost kick");
    });
}

#[test]
fn a_worker_that_sleeps_is_woken_for_a_job_or_a_parcel() {
    holds_only_with(&[WorkerSleeps, AlarmWakes], || {
        let shared = Box::leak(Box::<(alarm::Alarm, AtomicBool)>::default());
        let (alarm, parcel) = (&shared.0, &shared.1);
        let control = thread::spawn(move || alarm.announce_job());
        let neighbour = thread::spawn(move || {
            parcel.store(true, Release);
            alarm.wake();
        });
        alarm.set_asleep(true);
        worker_fences();
        let has_seen_both = alarm.take_job() & parcel.load(Acquire);
        control.join().unwrap();
        neighbour.join().unwrap();
        assert!(
            has_seen_both || alarm.bell.0.get(),
            "broken: a lost wake-up"
        );
    });
}
