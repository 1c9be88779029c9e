//! How a thread sleeps: on the host's bell, the kernel's descriptors and other threads at once.

use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use libc::{epoll_event, pollfd, sigset_t};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{Errno, Result};
use weft_commons::Tuning;

use crate::entry::{Entered, THREAD, enter};
use crate::kernel::{self, borrow};
use crate::layer::{Handle, Layer, Open};
use crate::signals;
use crate::table::Private;
use crate::user::Pointer;

/// What a sleeper's epoll reports.
const CALL: u64 = 0;
const BELL: u64 = 1;
const SIDE: u64 = 2;
const PROGRAM: u64 = 3;
const FILE: u64 = 4;

const EDGE: EventFlags = EventFlags::IN.union(EventFlags::ET);
const ONE_ONLY: EventFlags = EDGE.union(EventFlags::EXCLUSIVE);
/// After so many calls in a row that were for others, a sleeper goes to the end of the line.
const MOST_STRAYS: u8 = 4;
/// More files than this, or a sleep shorter than epoll's millisecond, are for `ppoll`.
const MOST_FILES: usize = 4;
const SHORTEST: Duration = Duration::from_micros(900);

/// What one thread at a time sleeps on.
pub struct Sleeper {
    epoll: Private,
    nudge: Private,
    /// Zero while no thread has it.
    ticket: u64,
    is_woken: bool,
    has_bells: bool,
    strays: u8,
    /// The program's epoll that is inside this one.
    inner: Option<(Handle, RawFd)>,
    nodes: Vec<Handle>,
}

impl Sleeper {
    fn new(side: &Private) -> Result<Self> {
        let epoll = Private::from(epoll::create(CreateFlags::CLOEXEC)?);
        let nudge = Private::from(eventfd(0, EventfdFlags::CLOEXEC)?);
        epoll::add(&epoll, &nudge, EventData::new_u64(BELL), EDGE)?;
        epoll::add(&epoll, side, EventData::new_u64(SIDE), EventFlags::IN)?;
        Ok(Self {
            epoll,
            nudge,
            ticket: 0,
            is_woken: false,
            has_bells: false,
            strays: 0,
            inner: None,
            nodes: Vec::new(),
        })
    }

    pub fn wake(&mut self) {
        if self.ticket != 0 && !std::mem::replace(&mut self.is_woken, true) {
            let _ = rustix::io::write(&self.nudge, &1_u64.to_ne_bytes());
        }
    }

    fn set_inner(&mut self, inner: Option<(Handle, RawFd)>) -> Result<()> {
        if let Some((_, fd)) = self.inner.take() {
            let _ = epoll::delete(&self.epoll, borrow(fd));
        }
        if let Some((_, fd)) = inner {
            let data = EventData::new_u64(PROGRAM);
            epoll::add(&self.epoll, borrow(fd), data, EventFlags::IN)?;
        }
        self.inner = inner;
        Ok(())
    }
}

/// Frees the sleeper of a thread that is cancelled in its sleep.
struct Farewell;

impl Drop for Farewell {
    fn drop(&mut self) {
        if let Some(mut layer) = enter() {
            let last = layer.thread.sleeper.get();
            layer.end_sleep(last);
            layer.stand_down();
        }
    }
}

thread_local! {
    static FAREWELL: Farewell = const { Farewell };
}

pub struct Wait<'a> {
    pub nodes: &'a [Handle],
    /// An epoll of the program's, whose kernel descriptors count too.
    pub epoll: Option<(Handle, RawFd)>,
    pub files: &'a [pollfd],
    pub deadline: Option<Instant>,
    pub mask: Pointer<sigset_t>,
}

impl Layer {
    pub fn wake_all(&mut self) {
        self.sleepers.iter_mut().for_each(Sleeper::wake);
    }

    /// Takes a descriptor that is about to be closed out of the sleepers' epolls.
    pub fn leave_sleepers(&mut self, fd: RawFd) {
        for sleeper in &mut self.sleepers {
            if sleeper.inner.is_some_and(|(_, inner)| inner == fd) {
                let _ = sleeper.set_inner(None);
            }
        }
    }

    fn begin_sleep(&mut self, wait: &Wait<'_>) -> Result<(usize, u64)> {
        let last = THREAD.with(|thread| thread.sleeper.get());
        // A signal handler may have jumped out of the thread's last sleep.
        self.end_sleep(last);
        let _ = FAREWELL.try_with(|_| ());
        let mut places = std::iter::once(last.0).chain(0..self.sleepers.len());
        let is_free = |&place: &usize| self.sleepers.get(place).is_some_and(|it| it.ticket == 0);
        let place = places.find(is_free).unwrap_or(self.sleepers.len());
        if place == self.sleepers.len() {
            let sleeper = Sleeper::new(self.side()?)?;
            self.sleepers.push(sleeper);
        }
        let ticket = self.next_serial();
        let sleeper = &mut self.sleepers[place];
        if let Some(link) = &self.link
            && let Some(membership) = link.membership.as_ref().filter(|_| !sleeper.has_bells)
        {
            let [call, bell] = [CALL, BELL].map(EventData::new_u64);
            epoll::add(&sleeper.epoll, &link.call, call, ONE_ONLY)?;
            epoll::add(&sleeper.epoll, &membership.bell, bell, ONE_ONLY)?;
            sleeper.has_bells = true;
        }
        if wait.epoll.is_some() && sleeper.inner != wait.epoll {
            sleeper.set_inner(wait.epoll)?;
        }
        (sleeper.ticket, sleeper.is_woken) = (ticket, false);
        sleeper.nodes.extend(wait.nodes);
        for handle in wait.nodes {
            self.nodes[handle.key].waiters.push(place);
        }
        self.sleeping += 1;
        THREAD.with(|thread| thread.sleeper.set((place, ticket)));
        Ok((place, ticket))
    }

    fn end_sleep(&mut self, (place, ticket): (usize, u64)) {
        let sleeper = self.sleepers.get_mut(place);
        let Some(sleeper) = sleeper.filter(|sleeper| sleeper.ticket == ticket && ticket != 0)
        else {
            return;
        };
        sleeper.ticket = 0;
        self.sleeping -= 1;
        while let Some(handle) = self.sleepers[place].nodes.pop() {
            if self.is_open(handle) {
                let waiters = &mut self.nodes[handle.key].waiters;
                waiters.retain(|&waiter| waiter != place);
            }
        }
    }

    /// Asks to be rung, and returns whether it is safe to sleep.
    fn arm(&mut self) -> bool {
        self.link.iter_mut().for_each(|link| link.exchange.arm());
        self.pump()
    }

    /// The host rings once, so a thread that wakes must ask again for those that sleep on.
    fn stand_down(&mut self) {
        if self.sleeping == 0 {
            self.link.iter_mut().for_each(|link| link.exchange.disarm());
        } else if !self.arm() && !self.pump() {
            // There may be more than one pump takes.
            self.wake_all();
        }
    }

    /// The kernel wakes the first sleeper in line, so busy ones should be ahead of idle ones.
    fn count_stray(&mut self, place: usize, is_stray: bool) {
        let (Some(sleeper), Some(link)) = (self.sleepers.get_mut(place), &self.link) else {
            return;
        };
        sleeper.strays = if is_stray { sleeper.strays + 1 } else { 0 };
        if sleeper.strays == MOST_STRAYS {
            sleeper.strays = 0;
            let _ = epoll::delete(&sleeper.epoll, &link.call);
            let data = EventData::new_u64(CALL);
            let _ = epoll::add(&sleeper.epoll, &link.call, data, ONE_ONLY);
        }
    }
}

/// Puts a `poll`'s kernel descriptors in the epoll, and returns how many of them went in.
fn enlist(epoll: RawFd, files: &[pollfd]) -> usize {
    let add = |file: &&pollfd| {
        let flags = EventFlags::from_bits_retain(u32::from(file.events as u16));
        let (flags, data) = (flags | EventFlags::ONESHOT, EventData::new_u64(FILE));
        epoll::add(borrow(epoll), borrow(file.fd), data, flags).is_ok()
    };
    match files.len() {
        ..=MOST_FILES => files.iter().take_while(add).count(),
        _ => 0,
    }
}

/// Returns how many events, and whether one of the wait's files is ready.
///
/// Only a sleep in the epoll itself keeps the host's bell from waking the next in line too.
fn doze(epoll: RawFd, events: &mut [epoll_event], wait: &Wait<'_>) -> Result<(usize, bool)> {
    let now = Instant::now;
    let most = wait
        .deadline
        .map(|end| end.saturating_duration_since(now()));
    if most.is_none_or(|most| most >= SHORTEST) {
        let enlisted = &wait.files[..enlist(epoll, wait.files)];
        let has_all = enlisted.len() == wait.files.len();
        let slept = has_all.then(|| kernel::epoll_sleep(epoll, events, most, wait.mask));
        for file in enlisted {
            let _ = epoll::delete(borrow(epoll), borrow(file.fd));
        }
        if let Some(slept) = slept {
            return slept.map(|count| (count, false));
        }
    }
    let own = pollfd {
        fd: epoll,
        events: libc::POLLIN,
        revents: 0,
    };
    let mut files = [&[own], wait.files].concat();
    let ready = kernel::poll_sleep(&mut files, most, wait.mask)?;
    Ok(match files[0].revents {
        0 => (0, ready > 0),
        _ => (kernel::epoll_now(epoll, events), ready > 1),
    })
}

impl Entered {
    /// Returns when something may have changed, and says whether to ask the kernel about the
    /// wait's epoll or files. It fails with `EINTR` once a signal handler has run.
    pub fn sleep(&mut self, wait: &Wait<'_>) -> Result<bool> {
        self.end_batch();
        if !self.arm() {
            self.stand_down();
            return Ok(self.glance(false));
        }
        let (place, ticket) = self.begin_sleep(wait)?;
        let sleeper = &self.sleepers[place];
        let (epoll, nudge) = (sleeper.epoll.as_raw_fd(), sleeper.nudge.as_raw_fd());
        let mut events = [epoll_event { events: 0, u64: 0 }; 5 + MOST_FILES];
        let thread = self.thread;
        thread.nudge.set(Some(nudge));
        let outcome = self.outside(|| match thread.caught.get() {
            0 => doze(epoll, &mut events, wait),
            _ => Err(Errno::INTR),
        });
        thread.nudge.set(None);
        self.end_sleep((place, ticket));
        self.link.iter_mut().for_each(|link| link.exchange.relay());
        let was_idle = self.pump();
        self.stand_down();
        let (count, has_files) = outcome?;
        let has = |source| events[..count].iter().any(|event| { event.u64 } == source);
        if has(CALL) {
            self.count_stray(place, was_idle);
        }
        if has(SIDE) {
            self.glance(true);
        }
        if has(PROGRAM)
            && wait.epoll.is_none()
            && let Some(sleeper) = self.sleepers.get_mut(place).filter(|it| it.ticket == 0)
        {
            sleeper.set_inner(None)?;
        }
        Ok(has_files || has(FILE) || has(PROGRAM))
    }
}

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
            is_nonblocking: flags & libc::MSG_DONTWAIT != 0
                || is_nonblocking.load(std::sync::atomic::Ordering::Relaxed),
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
