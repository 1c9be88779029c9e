//! The virtio device, for one connection to a tenant's socket.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use log::Level;
use nix::sys::eventfd::{EfdFlags, EventFd};
use vhost::vhost_user::{VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::{ShutdownHandle, VhostUserBackend, VringMutex, VringT};
use vm_memory::{GuestAddressSpace, GuestMemoryAtomic, GuestMemoryMmap};
use vmm_sys_util::epoll::EventSet;
use vmm_sys_util::event::{
    EventConsumer, EventFlag, EventNotifier, new_event_consumer_and_notifier,
};
use weft_abi::control::{CONTROL_RING, EVENT_RING, Notice, Operation, RING_SIZE, Status};
use weft_dataplane::{Bells, Ringer};

use super::memory::Table;
use super::rings::{self, Chain};
use super::session::{self, Answer};
use crate::compiler::{self, Asker, Source};
use crate::host::Tenant;
use crate::lock;

const VIRTIO_F_VERSION_1: u64 = 1 << 32;
/// Events of the device's own, numbered after the rings' and the library's.
pub const BUS_ERROR: u16 = 3;
pub const LOOK_AGAIN: u16 = 4;

pub const SHARE_HINT: &str = "the guest's memory is not shared with the backend: give QEMU \
                              `-object memory-backend-memfd,id=m,size=SIZE,share=on -machine \
                              memory-backend=m`, or Cloud Hypervisor `--memory shared=on`";

#[derive(Default)]
struct State {
    table: Option<Arc<Table>>,
    /// The rings have been resumed since they last stopped.
    is_running: bool,
    owes_hello: bool,
    /// Counts the stops, so that work begun before one is not finished after it.
    stops: u64,
    is_closed: bool,
    was_negotiated: bool,
}

pub struct Device {
    tenant: Arc<Tenant>,
    ringer: Arc<Mutex<Ringer>>,
    state: Mutex<State>,
    pub bus_error: Arc<EventFd>,
    pub look_again: EventFd,
    /// The library's epoll, which outlives every call into the device.
    pub epoll: OnceLock<RawFd>,
    pub connection: OnceLock<ShutdownHandle>,
}

/// # Safety
/// `owner` keeps its descriptor open while it is borrowed.
unsafe fn borrow(owner: &impl AsRawFd) -> BorrowedFd<'_> {
    // SAFETY: the caller's promise.
    unsafe { BorrowedFd::borrow_raw(owner.as_raw_fd()) }
}

fn bells(ring: &VringMutex) -> Option<Bells> {
    let ring = ring.get_ref();
    // SAFETY: the ring is locked, and owns both.
    let (kick, call) = unsafe {
        (
            borrow(ring.get_kick().as_ref()?),
            ring.get_call().as_ref().map(|call| borrow(call)),
        )
    };
    let link = std::fs::read_link(format!("/proc/self/fd/{}", kick.as_raw_fd()));
    // Anything else could wake the workers without the tenant paying for it.
    link.map_or(true, |link| link.as_os_str() == "anon_inode:[eventfd]")
        .then_some(())?;
    Some(Bells {
        kick: kick.try_clone_to_owned().ok()?,
        call: call.and_then(|call| call.try_clone_to_owned().ok()),
    })
}

impl Device {
    pub fn new(tenant: &Arc<Tenant>, ringer: &Arc<Mutex<Ringer>>) -> io::Result<Self> {
        let eventfd = || EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC);
        Ok(Self {
            tenant: tenant.clone(),
            ringer: ringer.clone(),
            state: Mutex::default(),
            bus_error: Arc::new(eventfd()?),
            look_again: eventfd()?,
            epoll: OnceLock::new(),
            connection: OnceLock::new(),
        })
    }

    fn stop(&self, state: &mut State) {
        lock(&self.tenant.guest).reset(&self.tenant);
        (state.is_running, state.stops) = (false, state.stops + 1);
    }

    /// The connection has ended. Nothing more is done for it, whatever its threads were doing.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        self.stop(&mut state);
        state.is_closed = true;
        if state.was_negotiated && state.table.is_none() {
            self.tenant.log.log(
                Level::Warn,
                format_args!(
                    "the hypervisor left without sending any memory; if the guest had started, \
                     {SHARE_HINT}"
                ),
            );
        }
    }

    fn hang_up(&self, reason: impl std::fmt::Display) {
        self.tenant
            .log
            .log(Level::Warn, format_args!("detached: {reason}"));
        self.connection.wait().shutdown();
    }

    fn signal(&self, ring: &VringMutex) {
        if let Some(call) = ring.get_ref().get_call() {
            // SAFETY: the ring is locked, and owns it.
            lock(&self.ringer).ring(unsafe { borrow(call) });
        }
    }

    /// The event ring's kick is for the workers, so the library must not take it.
    fn leave_kick_to_workers(&self, ring: &VringMutex) {
        if let (Some(&epoll), Some(kick)) = (self.epoll.get(), ring.get_ref().get_kick()) {
            // SAFETY: the call takes numbers, and both descriptors are open.
            unsafe {
                libc::epoll_ctl(
                    epoll,
                    libc::EPOLL_CTL_DEL,
                    kick.as_raw_fd(),
                    std::ptr::null_mut(),
                )
            };
        }
    }

    /// Sends the hello if it is owed, and answers one request. Returns true if there was one.
    fn work(&self, rings: &[VringMutex], was_kicked: bool) -> Result<bool, virtio_queue::Error> {
        let mut state = lock(&self.state);
        let Some(table) = state
            .table
            .clone()
            .filter(|_| !state.is_closed && rings.iter().all(rings::is_live))
        else {
            return Ok(false);
        };
        let (control, events, memory) = (&rings[CONTROL_RING], &rings[EVENT_RING], &*table.memory);
        if !std::mem::replace(&mut state.is_running, true) {
            rings.iter().for_each(|ring| rings::resume(ring, memory));
            state.owes_hello = true;
        } else if was_kicked && rings.iter().all(|ring| rings::is_blank(ring, memory)) {
            self.tenant.log.log(
                Level::Warn,
                format_args!("the rings look empty; most likely {SHARE_HINT}"),
            );
        }
        if state.owes_hello
            && let Some(chain) = Chain::take(events, memory)?
        {
            chain.finish(events, Notice::Hello as u16, &[])?;
            self.signal(events);
            state.owes_hello = false;
        }
        let Some(chain) = Chain::take(control, memory)? else {
            return Ok(false);
        };
        let (answer, _state) = match chain.request() {
            Ok((operation, body)) => match self.answer(state, &table, events, operation, &body) {
                Some(answered) => answered,
                None => return Ok(true),
            },
            Err(failure) => (Err(failure), state),
        };
        match answer {
            Ok(body) => chain.finish(control, Status::Ok as u16, &body)?,
            Err((status, message)) => {
                self.tenant
                    .log
                    .log(Level::Info, format_args!("request failed: {message}"));
                chain.finish(control, status as u16, message.as_bytes())?;
            }
        }
        self.signal(control);
        Ok(true)
    }

    /// Nothing if the rings stopped meanwhile: the request is taken again when they resume.
    fn answer<'s>(
        &'s self,
        state: MutexGuard<'s, State>,
        table: &Table,
        events: &VringMutex,
        operation: Operation,
        body: &[u8],
    ) -> Option<(Answer, MutexGuard<'s, State>)> {
        let tenant = &*self.tenant;
        if operation != Operation::Hello && !lock(&tenant.guest).is_greeted() {
            return Some((
                Err((
                    Status::NeedsHello,
                    "the device knows nothing of this driver: say hello".into(),
                )),
                state,
            ));
        }
        if !matches!(operation, Operation::Admit | Operation::AdmitByName) {
            let answer =
                lock(&tenant.guest).answer(tenant, table, operation, body, || bells(events));
            return Some((answer, state));
        }
        // A stop must not wait for the compiler.
        let stops = state.stops;
        drop(state);
        let built = session::slot(body).and_then(|(slot, rest)| {
            let name = String::from_utf8_lossy(&rest[..rest.len().min(256)]);
            let source = if operation == Operation::Admit {
                Source::File(rest)
            } else {
                Source::Named(&name)
            };
            let built =
                tenant
                    .compiler
                    .build(Asker::Guest(tenant.index), &tenant.config, source, None);
            let checked = built.and_then(|built| {
                compiler::check_lanes(&built.0.summary, tenant.config.lanes).map(|()| built)
            });
            checked
                .map(|built| (slot, built))
                .map_err(|refusal| (Status::Refused, refusal.to_string()))
        });
        let state = Some(lock(&self.state)).filter(|state| state.stops == stops)?;
        Some((
            built.map(|(slot, (built, times))| lock(&tenant.guest).admitted(slot, built, times)),
            state,
        ))
    }
}

impl VhostUserBackend for Device {
    type Bitmap = ();
    type Vring = VringMutex;

    fn num_queues(&self) -> usize {
        2
    }

    fn max_queue_size(&self) -> usize {
        RING_SIZE.into()
    }

    fn features(&self) -> u64 {
        VIRTIO_F_VERSION_1 | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits()
    }

    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        lock(&self.state).was_negotiated = true;
        VhostUserProtocolFeatures::MQ
            | VhostUserProtocolFeatures::CONFIG
            | VhostUserProtocolFeatures::REPLY_ACK
            | VhostUserProtocolFeatures::RESET_DEVICE
    }

    fn set_event_idx(&self, _: bool) {}

    /// The device has no configuration, but QEMU's GPIO device insists on reading some.
    fn get_config(&self, _: u32, size: u32) -> Vec<u8> {
        vec![0; size.min(4096) as usize]
    }

    fn reset_device(&self) {
        self.stop(&mut lock(&self.state));
    }

    fn stop_vring(&self, _: u32) -> io::Result<()> {
        self.stop(&mut lock(&self.state));
        Ok(())
    }

    fn update_memory(&self, memory: GuestMemoryAtomic<GuestMemoryMmap>) -> io::Result<()> {
        let table = Table::new(memory.memory().into_inner(), &self.bus_error, &self.tenant)?;
        let mut state = lock(&self.state);
        if lock(&self.tenant.guest).has_lost_memory(&table) {
            self.stop(&mut state);
        }
        state.table = Some(Arc::new(table));
        self.look_again.write(1).map(drop).map_err(Into::into)
    }

    fn exit_event(&self, _: usize) -> Option<(EventConsumer, EventNotifier)> {
        new_event_consumer_and_notifier(EventFlag::NONBLOCK | EventFlag::CLOEXEC).ok()
    }

    fn handle_event(
        &self,
        event: u16,
        _: EventSet,
        rings: &[VringMutex],
        _: usize,
    ) -> io::Result<()> {
        match event {
            BUS_ERROR => {
                self.bus_error.read()?;
                self.hang_up(
                    "a bus error in its memory; was the file behind it truncated, or did \
                     hugepages run out?",
                );
                return Ok(());
            }
            LOOK_AGAIN => _ = self.look_again.read(),
            _ => self.leave_kick_to_workers(&rings[EVENT_RING]),
        }
        match self.work(rings, usize::from(event) == CONTROL_RING) {
            // One request at a time, so that no flood of them hides the other events.
            Ok(true) => _ = self.look_again.write(1),
            Ok(false) | Err(virtio_queue::Error::QueueNotReady) => {}
            Err(error) => self.tenant.log.log(
                Level::Warn,
                format_args!("a virtqueue is corrupt ({error}): reset the device"),
            ),
        }
        Ok(())
    }
}
