//! The way in to the process's [`Layer`]: one thread at a time, with its signals held back.
#![allow(unsafe_code)]

use std::cell::{Cell, UnsafeCell};
use std::ops::{Deref, DerefMut};
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, compiler_fence};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use crate::layer::{Handle, Layer, Open};
use crate::table::{self, Kind};
use crate::{process, signals};

struct Guarded(UnsafeCell<Layer>);

// SAFETY: only an `Entered` reaches the layer, and only one of those is inside at a time.
unsafe impl Sync for Guarded {}

static TURN: Mutex<()> = Mutex::new(());
static LAYER: LazyLock<Guarded> = LazyLock::new(|| {
    process::follow_forks();
    Guarded(UnsafeCell::default())
});

unsafe extern "C" {
    /// glibc clears this before it starts a second thread.
    safe static __libc_single_threaded: AtomicU8;
}

/// Signal handlers use this too, so it is all plain cells.
pub struct Thread {
    pub is_inside: Cell<bool>,
    /// One bit for each signal that is held back until the thread leaves.
    pub held_back: Cell<u64>,
    /// One bit for each signal whose handler has run during the present call.
    pub caught: Cell<u64>,
    /// What a handler writes to, to cut short the sleep that the thread is about to begin.
    pub nudge: Cell<Option<RawFd>>,
    /// The sleeper that it used last, and the ticket that it had for it.
    pub sleeper: Cell<(usize, u64)>,
    /// It is working through a batch of events, and will be back for more.
    pub is_batching: Cell<bool>,
}

thread_local! {
    pub static THREAD: Thread = const {
        Thread {
            is_inside: Cell::new(false),
            held_back: Cell::new(0),
            caught: Cell::new(0),
            nudge: Cell::new(None),
            sleeper: Cell::new((0, 0)),
            is_batching: Cell::new(false),
        }
    };
}

pub struct Entered {
    layer: *mut Layer,
    pub thread: &'static Thread,
    /// A process with one thread saves itself the lock.
    turn: Option<MutexGuard<'static, ()>>,
}

/// Nothing if the thread is inside already: the layer's own calls go straight to libc.
#[inline(always)]
pub fn enter() -> Option<Entered> {
    // SAFETY: it has no destructor, so it lasts as long as the thread, which it cannot leave.
    let thread = unsafe { &*THREAD.with(std::ptr::from_ref) };
    if thread.is_inside.get() {
        return None;
    }
    thread.caught.set(0);
    let turn = take_turn(thread);
    Some(Entered {
        layer: LAYER.0.get(),
        thread,
        turn,
    })
}

#[inline(always)]
pub fn enter_for(fd: RawFd) -> Option<(Entered, Handle)> {
    let mut layer = table::is(fd, Kind::Tracked).then(enter)??;
    layer.find(fd).map(|handle| (layer, handle))
}

#[inline(always)]
pub fn enter_socket(fd: RawFd) -> Option<(Entered, Open)> {
    let (layer, handle) = enter_for(fd)?;
    layer.open(handle, fd).map(|open| (layer, open))
}

#[inline(always)]
fn take_turn(thread: &Thread) -> Option<MutexGuard<'static, ()>> {
    thread.is_inside.set(true);
    compiler_fence(SeqCst);
    let has_company = __libc_single_threaded.load(Relaxed) == 0;
    has_company.then(|| TURN.lock().unwrap_or_else(PoisonError::into_inner))
}

impl Entered {
    #[inline(always)]
    fn leave(&mut self) {
        let thread = self.thread;
        self.settle();
        let must_kick = self.take_kick(thread.is_batching.get());
        self.turn = None;
        // A worker on this core runs at once, so the kick waits until the lock is free.
        if let Some(device) = must_kick {
            device.kick();
        }
        compiler_fence(SeqCst);
        thread.is_inside.set(false);
        compiler_fence(SeqCst);
        if thread.held_back.get() != 0 {
            signals::let_through(thread.held_back.take());
        }
    }

    /// Lets other threads and signal handlers in while `work` runs. Anything can change meanwhile.
    pub fn outside<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.leave();
        let result = work();
        self.turn = take_turn(self.thread);
        result
    }

    /// Wakes the host for what has been sent, because the thread is about to wait.
    #[inline]
    pub fn end_batch(&mut self) {
        self.thread.is_batching.set(false);
        if let Some(device) = self.flush() {
            device.kick();
        }
    }
}

impl Deref for Entered {
    type Target = Layer;

    #[inline(always)]
    fn deref(&self) -> &Layer {
        // SAFETY: the thread has its turn, except within `outside`, which borrows `self`.
        unsafe { &*self.layer }
    }
}

impl DerefMut for Entered {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Layer {
        // SAFETY: as above.
        unsafe { &mut *self.layer }
    }
}

impl Drop for Entered {
    #[inline(always)]
    fn drop(&mut self) {
        self.leave();
    }
}
