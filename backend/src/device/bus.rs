//! Survives bus errors in guest memory, as when a tenant truncates the file behind it.
//!
//! The handler puts blank memory over the whole range, so that the access can go on, and tells the
//! tenant's thread to hang up.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicUsize};

use nix::sys::eventfd::EventFd;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

/// The most memory regions that a guest can have.
pub const MAX_REGIONS: usize = 32;

/// Free while `start` is zero, and in force while `end` is not.
struct Entry {
    start: AtomicUsize,
    end: AtomicUsize,
    alarm: AtomicI32,
}

/// Enough for the most tenants, each with an arena and three memory tables, logs included: the old,
/// the new, and that of a request which is being compiled.
static TABLE: [Entry; 1024 * (3 * (MAX_REGIONS + 1) + 1)] = [const {
    Entry {
        start: AtomicUsize::new(0),
        end: AtomicUsize::new(0),
        alarm: AtomicI32::new(0),
    }
}; _];

/// Bus errors in a range are survived while this lives. Drop it before the range is unmapped.
pub struct Watch {
    entry: Option<&'static Entry>,
    _alarm: Arc<EventFd>,
}

impl Watch {
    pub fn new(start: usize, length: usize, alarm: &Arc<EventFd>) -> Self {
        let entry = TABLE.iter().find(|entry| {
            entry
                .start
                .compare_exchange(0, start, SeqCst, SeqCst)
                .is_ok()
        });
        if let Some(entry) = entry {
            entry.alarm.store(alarm.as_raw_fd(), SeqCst);
            entry.end.store(start + length, SeqCst);
        }
        Self {
            entry,
            _alarm: alarm.clone(),
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some(entry) = self.entry {
            entry.end.store(0, SeqCst);
            entry.start.store(0, SeqCst);
        }
    }
}

extern "C" fn on_bus_error(_: libc::c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    // SAFETY: the kernel passes the details of this signal.
    let address = unsafe { (*info).si_addr() }.addr();
    // Reading `start` twice keeps an entry that is being reused from matching with half of each.
    let holds = |entry: &&Entry| {
        let start = entry.start.load(SeqCst);
        start != 0
            && (start..entry.end.load(SeqCst)).contains(&address)
            && entry.start.load(SeqCst) == start
    };
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED | libc::MAP_NORESERVE;
    // SAFETY: these calls are safe in a handler. The range is guest memory, which may change at any
    // time, and stays watched while this thread is using it.
    unsafe {
        if let Some(entry) = TABLE.iter().find(holds) {
            let (start, errno) = (entry.start.load(SeqCst), *libc::__errno_location());
            let blank = libc::mmap(
                start as *mut _,
                entry.end.load(SeqCst) - start,
                libc::PROT_READ | libc::PROT_WRITE,
                flags,
                -1,
                0,
            );
            libc::eventfd_write(entry.alarm.load(SeqCst), 1);
            *libc::__errno_location() = errno;
            if blank != libc::MAP_FAILED {
                return;
            }
        }
        libc::signal(libc::SIGBUS, libc::SIG_DFL);
    }
}

pub fn catch_bus_errors() -> nix::Result<()> {
    let action = SigAction::new(
        SigHandler::SigAction(on_bus_error),
        SaFlags::SA_SIGINFO,
        SigSet::empty(),
    );
    // SAFETY: the handler only makes calls that are safe in one.
    unsafe { sigaction(Signal::SIGBUS, &action) }.map(drop)
}
