//! Which sockets still exist.
//!
//! An epoll holds a file without counting as a reference to it, and drops it with the last one. So
//! every socket is put in one of two that the agent shares, and is gone when it is in neither.

use std::collections::HashSet;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, Result};

use crate::SocketId;

pub struct Registry<Fd> {
    /// A connection's kernel socket is always hung up, so one wait lists them all.
    pub connections: Fd,
    /// These can be listed only through `/proc`, which is twenty times as slow.
    pub others: Fd,
}

fn add(epoll: impl AsFd, file: BorrowedFd<'_>, id: SocketId, flags: EventFlags) -> Result<()> {
    match epoll::add(epoll, file, EventData::new_u64(id.to_bits()), flags) {
        Err(Errno::EXIST) => Ok(()),
        outcome => outcome,
    }
}

impl<Fd: AsFd> Registry<Fd> {
    pub fn add_connection(&self, file: BorrowedFd<'_>, id: SocketId) -> Result<()> {
        add(&self.connections, file, id, EventFlags::HUP)
    }

    pub fn add_other(&self, file: BorrowedFd<'_>, id: SocketId) -> Result<()> {
        add(&self.others, file, id, EventFlags::ONESHOT)
    }

    /// Moves a socket that has become a connection. It does no harm if it stays where it is.
    pub fn move_to_connections(&self, file: BorrowedFd<'_>, id: SocketId) {
        if self.add_connection(file, id).is_ok() {
            let _ = epoll::delete(&self.others, file);
        }
    }

    /// The bits of each socket's id. It reads the two in the order in which a socket moves.
    pub fn list(&self, expected: usize) -> Option<HashSet<u64>> {
        let path = format!("/proc/self/fdinfo/{}", self.others.as_fd().as_raw_fd());
        let facts = std::fs::read_to_string(path).ok()?;
        let data = |line: &str| {
            let (_, rest) = line.split_once(" data:")?;
            u64::from_str_radix(rest.split_whitespace().next()?, 16).ok()
        };
        let (mut events, now) = (Vec::with_capacity(expected + 1), Timespec::default());
        loop {
            epoll::wait(&self.connections, spare_capacity(&mut events), Some(&now)).ok()?;
            if events.len() < events.capacity() {
                let connections = events.iter().map(|event| event.data.u64());
                return Some(connections.chain(facts.lines().filter_map(data)).collect());
            }
            events = Vec::with_capacity(2 * events.capacity());
        }
    }
}
