//! What workers have to say about a tenant: that it keeps faulting, or has printed something.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::Thread;

use crate::tap::Printed;

const SECOND: u64 = 1_000_000_000;

pub struct Health {
    quarantined: AtomicBool,
    needs_attention: AtomicBool,
    watcher: Thread,
    /// No worker locks it.
    pub printed: Mutex<Printed>,
}

impl Health {
    pub fn new(watcher: Thread) -> Self {
        Self {
            quarantined: AtomicBool::new(false),
            needs_attention: AtomicBool::new(false),
            watcher,
            printed: Mutex::default(),
        }
    }

    #[inline(always)]
    pub fn is_quarantined(&self) -> bool {
        self.quarantined.load(Relaxed)
    }

    pub fn quarantine(&self) {
        self.quarantined.store(true, SeqCst);
        self.call_for_attention();
    }

    pub fn release(&self) {
        self.quarantined.store(false, SeqCst);
    }

    /// Wakes the watcher, unless it has yet to answer the last call.
    pub fn call_for_attention(&self) {
        if !self.needs_attention.load(Relaxed) && !self.needs_attention.swap(true, SeqCst) {
            self.watcher.unpark();
        }
    }

    pub fn take_call(&self) -> bool {
        self.needs_attention.swap(false, SeqCst)
    }
}

/// Counts one lane's faults, a second at a time.
pub struct FaultWindow {
    limit: u64,
    count: u64,
    ends: u64,
}

impl FaultWindow {
    pub fn new(limit: u64) -> Self {
        Self {
            limit,
            count: 0,
            ends: 0,
        }
    }

    pub fn is_overrun(&mut self, faults: u64, now: u64) -> bool {
        if now >= self.ends {
            (self.count, self.ends) = (0, now + SECOND);
        }
        self.count += faults;
        let overrun = (1..=self.count).contains(&self.limit);
        self.ends = if overrun { 0 } else { self.ends };
        overrun
    }
}
