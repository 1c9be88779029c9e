//! Holds verification to its time and memory.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::Policy;
use crate::refusal::Objection;

thread_local! {
    static BYTES: Cell<isize> = const { Cell::new(0) };
    static CALLS: Cell<u64> = const { Cell::new(0) };
}

/// The system's allocator, with a count for each thread. Make it the global allocator for
/// [`Policy::max_memory`] to hold.
pub struct Meter;

impl Meter {
    /// How often this thread has allocated or freed.
    pub fn calls() -> u64 {
        CALLS.get()
    }

    fn count(bytes: isize) {
        BYTES.set(BYTES.get().wrapping_add(bytes));
        CALLS.set(CALLS.get() + 1);
    }
}

// SAFETY: every call is passed on unchanged, and counting does not allocate.
unsafe impl GlobalAlloc for Meter {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        Self::count(layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        Self::count(layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, old: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        Self::count(size as isize - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.realloc(old, layout, size) }
    }

    unsafe fn dealloc(&self, old: *mut u8, layout: Layout) {
        Self::count(-(layout.size() as isize));
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(old, layout) }
    }
}

pub(crate) struct Budget {
    started: Instant,
    time: Duration,
    bytes_before: isize,
    memory: usize,
}

impl Budget {
    pub fn start(policy: &Policy) -> Self {
        let (time, memory) = (policy.max_time, policy.max_memory);
        Self {
            started: Instant::now(),
            time,
            bytes_before: BYTES.get(),
            memory,
        }
    }

    pub fn check(&self) -> Result<(), Objection> {
        let used = BYTES.get().wrapping_sub(self.bytes_before).max(0) as usize;
        let cause = if used > self.memory {
            format!("needs more than {} MiB to verify", self.memory >> 20)
        } else if self.started.elapsed() > self.time {
            format!("takes more than {:?} to verify", self.time)
        } else {
            return Ok(());
        };
        let help =
            "simplify its loops, or split it with tail calls; or have it certified elsewhere";
        Err(Objection {
            cause,
            help: help.into(),
            ..Objection::default()
        })
    }
}
