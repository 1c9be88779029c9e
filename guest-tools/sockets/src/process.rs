//! The process's life: what it inherits at `exec`, and what a `fork` leaves to the child.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::os::fd::RawFd;
use std::sync::LazyLock;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use rustix::net::{SocketAddrUnix, getpeername};
use weft_commons::message::{AGENT_VARIABLE, LEASE_VARIABLE};

use crate::entry::{Entered, enter};
use crate::layer::Layer;
use crate::table::{self, Kind};
use crate::{descriptors, kernel};

static OWNER: AtomicI32 = AtomicI32::new(0);

thread_local! {
    static FORKING: RefCell<Option<Entered>> = const { RefCell::new(None) };
}

#[used]
#[unsafe(link_section = ".init_array")]
static START: extern "C" fn() = start;

/// The agent's address, and the secret. Servers write over their environment, so it is read once.
pub fn agent() -> Option<&'static (String, u128)> {
    static AGENT: LazyLock<Option<(String, u128)>> = LazyLock::new(|| {
        let variable = std::env::var(AGENT_VARIABLE).ok()?;
        let (name, secret) = variable.rsplit_once(':')?;
        Some((name.into(), u128::from_str_radix(secret, 16).ok()?))
    });
    AGENT.as_ref()
}

/// The number may have come to mean another file since the variable was set.
fn lease(agent: &str) -> Option<RawFd> {
    let fd = std::env::var(LEASE_VARIABLE)
        .ok()?
        .parse::<u16>()
        .ok()?
        .into();
    let peer = SocketAddrUnix::try_from(getpeername(kernel::borrow(fd)).ok()??).ok()?;
    (peer.abstract_name() == Some(agent.as_bytes())).then_some(fd)
}

extern "C" fn start() {
    let Some((name, _)) = agent() else {
        return;
    };
    if let Some(lease) = lease(name) {
        table::mark(lease, Kind::Private);
    }
    let files = std::fs::read_dir("/proc/self/fd").into_iter().flatten();
    let numbers = files.filter_map(|file| file.ok()?.file_name().to_str()?.parse().ok());
    for fd in numbers.collect::<Vec<RawFd>>() {
        descriptors::inherit(fd);
    }
    table::in_range(0, 2, Kind::Tracked).for_each(crate::hooks::stdio::replace_standard);
}

fn pid() -> i32 {
    rustix::process::getpid().as_raw_nonzero().get()
}

/// The child of a `vfork` has descriptors of its own, but its parent's memory.
pub fn is_borrowing_memory() -> bool {
    OWNER.load(Relaxed) != pid()
}

/// This comes after the allocator has done the same, so the layer's lock is taken before its.
pub fn follow_forks() {
    extern "C" fn before() {
        FORKING.set(enter());
    }
    extern "C" fn in_parent() {
        FORKING.take();
    }
    extern "C" fn in_child() {
        OWNER.store(pid(), Relaxed);
        if let Some(mut layer) = FORKING.take() {
            layer.start_afresh();
        }
    }
    OWNER.store(pid(), Relaxed);
    // SAFETY: a preloaded library is never unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

impl Layer {
    /// The child joins, and watches its sockets, only when it first uses them.
    fn start_afresh(&mut self) {
        if let Some(link) = &mut self.link {
            link.membership = None;
            link.exchange.disown();
        }
        self.sleepers.clear();
        (self.side, self.probe) = (None, None);
        (self.sleeping, self.listening) = (0, 0);
        for (_, node) in &mut self.nodes {
            (node.is_watched, node.in_side) = (false, None);
            node.waiters.clear();
        }
        self.touch_all();
    }
}
