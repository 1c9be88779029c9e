//! `poll` and `select`, over Weft's sockets and the kernel's descriptors.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use libc::{POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, pollfd, sigset_t};
use rustix::io::{Errno, Result};
use weft_commons::Role;

use crate::entry::{Entered, enter};
use crate::kernel;
use crate::layer::{Body, Handle, Layer};
use crate::sleep::Wait;
use crate::table::{self, Kind};
use crate::user::Pointer;

/// What each of `select`'s sets asks for, and what counts as an answer.
const SETS: [(i16, i16); 3] = [
    (POLLIN, POLLIN | POLLHUP | POLLERR),
    (POLLOUT, POLLOUT | POLLERR),
    (POLLPRI, POLLPRI),
];

impl Layer {
    /// The node, unless the kernel can answer for the descriptor by itself.
    fn polled_node(&mut self, fd: c_int) -> Option<Handle> {
        let handle = table::is(fd, Kind::Tracked).then(|| self.find(fd))??;
        let Body::Socket(_, socket) = self.nodes[handle.key].body else {
            return Some(handle);
        };
        match socket.role() {
            Role::Kernel => None,
            // Another thread's first send can make it Weft's while this one waits.
            Role::Fresh => socket.state.lock().is_udp.then_some(handle),
            _ => Some(handle),
        }
    }
}

struct Poll<'a> {
    files: &'a mut [pollfd],
    /// The layer's descriptors and the kernel's, each with its place in `files`.
    nodes: Vec<Handle>,
    node_places: Vec<usize>,
    others: Vec<pollfd>,
    other_places: Vec<usize>,
}

impl<'a> Poll<'a> {
    fn sort(layer: &mut Layer, files: &'a mut [pollfd]) -> Self {
        let mut poll = Self {
            files,
            nodes: Vec::new(),
            node_places: Vec::new(),
            others: Vec::new(),
            other_places: Vec::new(),
        };
        for (place, file) in poll.files.iter_mut().enumerate() {
            file.revents = 0;
            if let Some(handle) = layer.polled_node(file.fd) {
                poll.nodes.push(handle);
                poll.node_places.push(place);
            } else if file.fd >= 0 {
                poll.others.push(*file);
                poll.other_places.push(place);
            }
        }
        poll
    }

    fn look_at_nodes(&mut self, layer: &mut Layer) -> Result<usize> {
        for handle in &self.nodes {
            if layer.is_open(*handle) {
                layer.watch(handle.key)?;
            }
        }
        layer.pump();
        let mut count = 0;
        for (&handle, &place) in self.nodes.iter().zip(&self.node_places) {
            let file = &mut self.files[place];
            file.revents = match layer.is_open(handle) {
                true => layer.readiness(handle.key) as i16 & (file.events | POLLERR | POLLHUP),
                false => POLLNVAL,
            };
            count += usize::from(file.revents != 0);
        }
        Ok(count)
    }

    fn look_at_others(&mut self) -> Result<usize> {
        if self.others.is_empty() {
            return Ok(0);
        }
        let count = kernel::poll_now(&mut self.others)?;
        for (other, &place) in self.others.iter().zip(&self.other_places) {
            self.files[place].revents = other.revents;
        }
        Ok(count)
    }

    fn run(
        mut self,
        layer: &mut Entered,
        deadline: Option<Instant>,
        mask: Pointer<sigset_t>,
    ) -> Result<usize> {
        layer.end_batch();
        let mut must_look = false;
        loop {
            let is_last = deadline.is_some_and(|deadline| deadline <= Instant::now());
            layer.glance(is_last);
            let mut count = self.look_at_nodes(layer)?;
            if count > 0 || is_last || must_look {
                count += self.look_at_others()?;
            }
            if count > 0 || is_last {
                return Ok(count);
            }
            must_look = layer.sleep(&Wait {
                nodes: &self.nodes,
                epoll: None,
                files: &self.others,
                deadline,
                mask,
            })?;
        }
    }
}

/// Nothing if the kernel can answer for all of the descriptors.
pub fn poll(
    files: &mut [pollfd],
    timeout: Option<Duration>,
    mask: Pointer<sigset_t>,
) -> Option<Result<c_int>> {
    let is_tracked = |file: &pollfd| table::is(file.fd, Kind::Tracked);
    let mut layer = files.iter().any(is_tracked).then(enter)??;
    let poll = Poll::sort(&mut layer, files);
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    (!poll.nodes.is_empty()).then(|| Ok(poll.run(&mut layer, deadline, mask)? as c_int))
}

/// Programs pass their descriptor limit with sets of the usual size. That works because Linux
/// stops at the end of the process's table.
fn within_table(count: usize) -> usize {
    if count <= libc::FD_SETSIZE {
        return count;
    }
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
    let size = status.lines().find_map(|line| line.strip_prefix("FDSize:"));
    count.min(
        size.and_then(|size| size.trim().parse().ok())
            .unwrap_or(count),
    )
}

pub fn select(
    count: c_int,
    sets: [Pointer<u64>; 3],
    timeout: Option<Duration>,
    mask: Pointer<sigset_t>,
) -> Option<Result<c_int>> {
    let count = within_table(usize::try_from(count).ok()?);
    let mut sets = sets.map(|set| set.slice(count.div_ceil(64)).unwrap_or_default());
    let has = |set: &[u64], fd: usize| set.get(fd / 64).is_some_and(|it| it >> (fd % 64) & 1 == 1);
    let is_wanted = |fd: c_int| sets.iter().any(|set| has(set, fd as usize));
    let last = count.checked_sub(1)? as u32;
    table::in_range(0, last, Kind::Tracked).find(|&fd| is_wanted(fd))?;
    let file = |fd: c_int| {
        let asked = sets
            .iter()
            .zip(SETS)
            .filter(|(set, _)| has(set, fd as usize));
        pollfd {
            fd,
            events: asked.fold(0, |events, (_, (question, _))| events | question),
            revents: 0,
        }
    };
    let wanted = (0..count as c_int).filter(|&fd| is_wanted(fd));
    let mut files: Vec<_> = wanted.map(file).collect();
    if let Err(error) = poll(&mut files, timeout, mask)? {
        return Some(Err(error));
    }
    if files.iter().any(|file| file.revents & POLLNVAL != 0) {
        return Some(Err(Errno::BADF));
    }
    let mut ready = 0;
    for (set, (question, answers)) in sets.iter_mut().zip(SETS) {
        set.fill(0);
        for file in &files {
            if file.events & question != 0 && file.revents & answers != 0 {
                set[file.fd as usize / 64] |= 1 << (file.fd % 64);
                ready += 1;
            }
        }
    }
    Some(Ok(ready))
}
