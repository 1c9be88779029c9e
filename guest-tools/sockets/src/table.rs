//! Which descriptors are the layer's business. Looking takes no lock, so others pay one load.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU8};

use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Resource, getrlimit};

/// Linux's default for `fs.nr_open`.
const SIZE: usize = 1 << 20;

static KINDS: [AtomicU8; SIZE] = [const { AtomicU8::new(0) }; SIZE];
static HIGHEST: AtomicI32 = AtomicI32::new(-1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Other,
    /// A socket or an epoll that the layer has a node for.
    Tracked,
    /// The layer's own, which the program may not close.
    Private,
}

#[inline(always)]
pub fn is(fd: RawFd, kind: Kind) -> bool {
    let entry = KINDS.get(fd as usize);
    entry.map_or(0, |entry| entry.load(Acquire)) == kind as u8
}

pub fn has_room_for(fd: RawFd) -> bool {
    (fd as usize) < SIZE
}

pub fn mark(fd: RawFd, kind: Kind) {
    if let Some(entry) = KINDS.get(fd as usize) {
        entry.store(kind as u8, Release);
        HIGHEST.fetch_max(fd, Relaxed);
    }
}

pub fn in_range(first: u32, last: u32, kind: Kind) -> impl Iterator<Item = RawFd> {
    let last = i64::from(last).min(HIGHEST.load(Relaxed).into());
    (i64::from(first)..=last)
        .map(|fd| fd as RawFd)
        .filter(move |&fd| is(fd, kind))
}

/// Moves a descriptor out of the way of programs that count on getting the lowest number.
pub fn hide(fd: OwnedFd) -> OwnedFd {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let moved = fcntl_dupfd_cloexec(&fd, (limit.min(1024) * 3 / 4) as RawFd);
    let fd = moved.unwrap_or(fd);
    mark(fd.as_raw_fd(), Kind::Private);
    fd
}

pub struct Private(OwnedFd);

impl From<OwnedFd> for Private {
    fn from(fd: OwnedFd) -> Self {
        Self(hide(fd))
    }
}

impl AsFd for Private {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Private {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        mark(self.0.as_raw_fd(), Kind::Other);
    }
}
