//! How a worker sleeps, and how others wake it.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::time::TimeSpec;

/// For an eventfd that wakes the worker, but none of its lanes.
pub const NO_LANE: usize = usize::MAX;

pub struct Alarm {
    asleep: AtomicBool,
    /// Looking at this is cheaper than looking into an empty channel.
    jobs: AtomicUsize,
    bell: EventFd,
    epoll: Epoll,
}

impl Alarm {
    pub fn new() -> io::Result<Self> {
        let bell = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?;
        let alarm = Self {
            asleep: AtomicBool::new(false),
            jobs: AtomicUsize::new(0),
            bell,
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
        };
        alarm.listen(&alarm.bell, NO_LANE)?;
        Ok(alarm)
    }

    /// Wakes a lane on each write to an eventfd. That is never read, so it can never block.
    pub fn listen(&self, eventfd: impl AsFd, lane: usize) -> io::Result<()> {
        Ok(self.epoll.add(
            eventfd,
            EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, lane as u64),
        )?)
    }

    pub fn ignore(&self, eventfd: impl AsFd) {
        let _ = self.epoll.delete(eventfd);
    }

    /// The worker says this, fences, and looks for work once more before it sleeps.
    pub fn set_asleep(&self, asleep: bool) {
        self.asleep.store(asleep, Relaxed);
    }

    /// Wakes the worker for work that was handed to it before this call.
    pub fn wake(&self) {
        std::sync::atomic::fence(SeqCst);
        if self.asleep.load(Relaxed) && self.asleep.swap(false, Relaxed) {
            let _ = self.bell.write(1);
        }
    }

    pub fn announce_job(&self) {
        self.jobs.fetch_add(1, SeqCst);
        self.wake();
    }

    /// True once for each job that was announced.
    #[inline]
    pub fn take_job(&self) -> bool {
        self.jobs.load(Relaxed) > 0 && self.jobs.fetch_sub(1, SeqCst) > 0
    }

    pub fn sleep(&self, most: Option<Duration>, mut wake: impl FnMut(usize)) {
        let mut events = [EpollEvent::empty(); 64];
        let timeout = most.map(TimeSpec::from_duration);
        let timeout = timeout.as_ref().map_or(ptr::null(), |timeout| {
            ptr::from_ref::<libc::timespec>(timeout.as_ref())
        });
        let (epoll, no_mask) = (self.epoll.0.as_raw_fd(), ptr::null::<libc::sigset_t>());
        // SAFETY: the events and the timeout outlive the call.
        let mut result = unsafe {
            libc::syscall(
                libc::SYS_epoll_pwait2,
                epoll,
                events.as_mut_ptr(),
                events.len(),
                timeout,
                no_mask,
                0_usize,
            )
        };
        // Before Linux 5.11, timeouts are whole milliseconds.
        if result < 0 && io::Error::last_os_error().kind() != io::ErrorKind::Interrupted {
            let milliseconds = most.map_or(1000, |most| {
                most.as_micros().div_ceil(1000).min(1000) as u16
            });
            let count = self
                .epoll
                .wait(&mut events, EpollTimeout::from(milliseconds));
            result = count.unwrap_or(0) as i64;
        }
        let events = events.iter().take(result.max(0) as usize);
        events.for_each(|event| wake(event.data() as usize));
    }
}
