//! The way in to the process's [`Layer`]: one thread at a time, with its signals held back.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use crate::layer::{Handle, Layer, Open};
use crate::table::{self, Kind};
use crate::{process, signals};

static LAYER: LazyLock<Mutex<Layer>> = LazyLock::new(|| {
    process::follow_forks();
    Mutex::new(Layer::default())
});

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

pub struct Entered(Option<MutexGuard<'static, Layer>>);

/// Nothing if the thread is inside already: the layer's own calls go straight to libc.
#[inline(always)]
pub fn enter() -> Option<Entered> {
    if THREAD.with(|thread| thread.is_inside.get()) {
        return None;
    }
    THREAD.with(|thread| thread.caught.set(0));
    Some(Entered(Some(lock())))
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
fn lock() -> MutexGuard<'static, Layer> {
    THREAD.with(|thread| thread.is_inside.set(true));
    compiler_fence(SeqCst);
    LAYER.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Entered {
    #[inline(always)]
    fn leave(&mut self) {
        self.settle();
        let must_kick = self.take_kick();
        self.0 = None;
        // A worker on this core runs at once, so the kick waits until the lock is free.
        if let Some(device) = must_kick {
            device.kick();
        }
        compiler_fence(SeqCst);
        THREAD.with(|thread| {
            thread.is_inside.set(false);
            compiler_fence(SeqCst);
            if thread.held_back.get() != 0 {
                signals::let_through(thread.held_back.take());
            }
        });
    }

    /// Lets other threads and signal handlers in while `work` runs. Anything can change meanwhile.
    pub fn outside<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.leave();
        let result = work();
        self.0 = Some(lock());
        result
    }
}

impl Deref for Entered {
    type Target = Layer;

    #[inline(always)]
    fn deref(&self) -> &Layer {
        self.0.as_ref().expect("only `outside` lets go")
    }
}

impl DerefMut for Entered {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Layer {
        self.0.as_mut().expect("only `outside` lets go")
    }
}

impl Drop for Entered {
    #[inline(always)]
    fn drop(&mut self) {
        self.leave();
    }
}
