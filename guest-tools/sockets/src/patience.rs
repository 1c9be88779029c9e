//! Blocking calls: their timeouts, and what a signal does to them.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::io::{Errno, Result};
use weft_commons::Tuning;

use crate::entry::Entered;
use crate::layer::Open;
use crate::signals;
use crate::sleep::Wait;
use crate::user::Pointer;

/// The waiting that one call on a socket may do.
pub struct Patience {
    is_nonblocking: bool,
    timeout: fn(&Tuning) -> u64,
    deadline: Option<Instant>,
}

impl Patience {
    #[inline(always)]
    fn new(open: Open, flags: i32, timeout: fn(&Tuning) -> u64) -> Self {
        let is_nonblocking = &open.socket.is_nonblocking;
        Self {
            is_nonblocking: flags & libc::MSG_DONTWAIT != 0 || is_nonblocking.load(Relaxed),
            timeout,
            deadline: None,
        }
    }

    #[inline(always)]
    pub fn to_receive(open: Open, flags: i32) -> Self {
        Self::new(open, flags, |tuning| tuning.receive_timeout)
    }

    #[inline(always)]
    pub fn to_send(open: Open, flags: i32) -> Self {
        Self::new(open, flags, |tuning| tuning.send_timeout)
    }

    pub fn blocks(&self) -> bool {
        !self.is_nonblocking
    }

    /// Returns when the call is worth another try.
    pub fn wait(&mut self, layer: &mut Entered, open: Open) -> Result<()> {
        if layer.has_lost_agent {
            return Err(Errno::NETDOWN);
        }
        if self.is_nonblocking {
            return Err(Errno::AGAIN);
        }
        if layer.watch(open.handle.key)? {
            return Ok(());
        }
        let timeout = (self.timeout)(&open.socket.state.lock().tuning);
        if timeout != 0 {
            let now = Instant::now();
            let end = now + Duration::from_micros(timeout);
            if *self.deadline.get_or_insert(end) <= now {
                return Err(Errno::AGAIN);
            }
        }
        let outcome = layer.sleep(&Wait {
            nodes: &[open.handle],
            epoll: None,
            files: &[],
            deadline: self.deadline,
            mask: Pointer::NULL,
        });
        if !layer.is_open(open.handle) {
            return Err(Errno::BADF);
        }
        if outcome != Err(Errno::INTR) {
            return outcome.map(drop);
        }
        // Linux never restarts a call that has a timeout.
        let caught = layer.thread.caught.take();
        match caught == 0 || timeout == 0 && signals::all_restart(caught) {
            true => Ok(()),
            false => Err(Errno::INTR),
        }
    }
}
