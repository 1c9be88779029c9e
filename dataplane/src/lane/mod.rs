//! A tenant's share of one worker, and what the worker does on each visit to it.

mod filter;
pub mod guest;
pub mod neighbours;
pub mod network;
mod source;
mod stack;

use std::os::fd::AsFd;
use std::sync::Arc;

use weft_abi::control::{Claim, RAW_SLOT};
use weft_abi::{Address, Counter, Plain};
use weft_runtime::wire::{self, Ports};
use weft_runtime::{Frame, Lane, Outbox, Work};

use self::guest::{Guest, Programs};
use self::network::{Link, Network};
use crate::bell::Ringer;
use crate::dpdk::BURST;
use crate::fabric::QUOTA;
use crate::health::{FaultWindow, Health};
use crate::keys::Rights;
use crate::settings::TenantSettings;

pub struct LaneState {
    pub lane: Lane<'static>,
    pub guest: Guest,
    /// The operator's functions, which see a packet before the guest's do.
    pub operator: Programs,
    /// One bit for each of the guest's slots that holds a protocol; and whether any function is on.
    protocols: u64,
    has_functions: bool,
    pub network: Network,
    /// The frames of this visit, and room to sort them into. Both are empty between visits.
    frames: Vec<Frame>,
    spare: Vec<Frame>,
    /// The outbound queue to start with, so that none starves the rest.
    next_queue: u32,
    /// One bit for each outbound queue that was taken from since the guest was last rung.
    drained: u64,
    health: Arc<Health>,
    window: FaultWindow,
    rights: Option<Rights>,
    /// Cycles, scaled by the weight; and the scale, in 65,536ths.
    pub used: u64,
    pub scale: u64,
}

/// Where a frame goes once the functions have passed it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Taker {
    Protocol(u32),
    Error(u32),
    Provider,
}

/// The set bits of `mask`, from bit `first` on and round again.
#[inline(always)]
fn bits(mask: u64, first: u32) -> impl Iterator<Item = usize> {
    let mut rest = mask.rotate_right(first);
    std::iter::from_fn(move || {
        let bit = (rest != 0).then(|| rest.trailing_zeros())?;
        rest &= rest - 1;
        Some((bit + first) as usize % 64)
    })
}

#[inline(always)]
fn faults(lane: &Lane<'_>) -> u64 {
    lane.counters.get(Counter::DropFault) + lane.counters.get(Counter::DropNoFuel)
}

impl LaneState {
    pub fn new(tenant: &TenantSettings, index: usize, health: Arc<Health>) -> Self {
        let addresses: Vec<Address> = tenant
            .addresses
            .iter()
            .map(|net| net.addr().into())
            .collect();
        let mut lane = Lane::new(index as u32, tenant.mtu.into(), tenant.fuel, &addresses);
        lane.random = fastrand::u64(..);
        Self {
            lane,
            guest: Guest::default(),
            operator: Programs::default(),
            protocols: 0,
            has_functions: false,
            network: Network::new(tenant),
            frames: Vec::with_capacity(QUOTA),
            spare: Vec::with_capacity(QUOTA),
            next_queue: 0,
            drained: 0,
            health,
            window: FaultWindow::new(tenant.max_faults),
            rights: tenant.rights,
            used: 0,
            scale: (1 << 16) / u64::from(tenant.weight.max(1)),
        }
    }

    /// Must follow any change to the programs.
    pub fn recount(&mut self) {
        let slots = self.guest.programs.iter().enumerate();
        let protocols = slots.filter(|(_, program)| {
            program
                .as_ref()
                .is_some_and(|program| !program.is_function())
        });
        self.protocols = protocols.fold(0, |mask, (slot, _)| mask | 1 << slot);
        self.has_functions = self
            .operator
            .iter()
            .chain(&self.guest.programs)
            .flatten()
            .any(|program| program.is_function());
    }

    /// With protection keys, opens this tenant's arena to the thread and shuts the others.
    #[inline(always)]
    pub fn open_arena(&self) {
        if let Some(rights) = self.rights {
            rights.take();
        }
    }

    #[inline(always)]
    fn is_running(&self) -> bool {
        self.guest.kick.is_some() && !self.health.is_quarantined()
    }

    /// How many of the tenant's lanes take packets, as far as this one knows.
    pub fn serving(&self) -> usize {
        match &self.guest.nic {
            Some(nic) => nic.receiving_lanes,
            None if self.guest.kick.is_some() || self.has_functions => usize::MAX,
            None => 0,
        }
    }

    /// Says whether the guest must kick.
    pub fn set_host_sleeps(&self, sleeps: bool) {
        if let Some(nic) = &self.guest.nic {
            self.open_arena();
            nic.set_host_sleeps(sleeps);
        } else if self.guest.kick.is_some() {
            self.open_arena();
            guest::set_host_sleeps(&self.lane, sleeps);
        }
    }

    /// When, on the worker's clock, the lane next has work that nothing will wake the worker for.
    #[inline(always)]
    pub fn next_due(&mut self) -> Option<u64> {
        let mut due = self.network.next_retry();
        for slot in bits(if self.is_running() { self.protocols } else { 0 }, 0) {
            let Some(program) = &mut self.guest.programs[slot] else {
                continue;
            };
            let timer = program
                .slot
                .timers
                .next_due()
                .map(|due| due.saturating_sub_signed(self.guest.clock_offset));
            due = [due, timer, program.slot.deferred.then_some(0)]
                .into_iter()
                .flatten()
                .min();
        }
        due
    }

    /// One bit for each outbound queue that holds an entry.
    #[inline(always)]
    pub fn ready_queues(&self) -> u64 {
        if !self.is_running() {
            return self.guest.nic.as_ref().map_or(0, |nic| nic.ready_queues());
        }
        bits(self.guest.outbound, 0)
            .filter(|&queue| self.lane.outbound[queue].is_ready())
            .fold(0, |mask, queue| mask | 1 << queue)
    }

    /// Runs a burst of each kind of work. `index` is the lane's place in the worker.
    pub fn visit(&mut self, link: &mut Link<'_>, index: usize, ready: u64) {
        self.lane.now = link.now.saturating_add_signed(self.guest.clock_offset);
        let is_running = self.is_running();
        if is_running {
            guest::record_clock(&self.lane);
        }
        let inbox = &mut link.fabric.inboxes[index];
        std::mem::swap(&mut inbox.frames, &mut self.frames);
        self.lane
            .counters
            .add(Counter::Received, self.frames.len() as u64);
        self.lane
            .counters
            .add(Counter::DropQuota, std::mem::take(&mut inbox.over_quota));
        if self.has_functions {
            self.filter(link, true);
        }
        let faults_before = faults(&self.lane);
        if is_running {
            self.run_guest(link, ready);
        } else if self.guest.nic.is_some() {
            self.run_nic(link, ready);
        } else {
            self.turn_away(link);
        }
        if self.network.next_retry().is_some_and(|due| due <= link.now) {
            self.network.retry(link, &mut self.lane.counters);
        }
        let faulted = faults(&self.lane) - faults_before;
        if faulted > 0 && self.window.is_overrun(faulted, link.now) {
            self.health.quarantine();
        }
        if !self.lane.trace.lines().is_empty() {
            self.health.call_for_attention();
        }
    }

    #[inline(always)]
    fn run_guest(&mut self, link: &mut Link<'_>, ready: u64) {
        if self.has_functions {
            self.filter(link, false);
        }
        if !self.frames.is_empty() {
            self.deliver(link);
        }
        let sent = self.lane.counters.get(Counter::Sent);
        for queue in bits(ready, self.next_queue) {
            match self.guest.consumers[queue] {
                slot if slot == RAW_SLOT as u8 => self.run_raw(link, queue),
                slot => self.run(link, slot.into(), Work::Queue(queue)),
            }
            self.drained |= 1 << queue;
            self.next_queue = (queue as u32 + 1) % 64;
            if self.lane.counters.get(Counter::Sent) - sent >= Outbox::SENT as u64 {
                break;
            }
        }
        for slot in bits(self.protocols, 0) {
            let now = self.lane.now;
            let timers = self.guest.programs[slot]
                .as_mut()
                .and_then(|program| program.slot.timers.next_due());
            if timers.is_some_and(|due| due <= now) {
                self.run(link, slot, Work::Timers);
            }
            if self.guest.programs[slot]
                .as_ref()
                .is_some_and(|program| program.slot.deferred)
            {
                self.run(link, slot, Work::Flush);
            }
        }
    }

    fn filter(&mut self, link: &mut Link<'_>, operators: bool) {
        let programs = if operators {
            &mut self.operator
        } else {
            &mut self.guest.programs
        };
        for function in programs
            .iter_mut()
            .flatten()
            .filter(|program| program.is_function())
        {
            filter::filter(
                function,
                (&mut self.lane, &mut self.network),
                link,
                &mut self.frames,
                &mut self.spare,
            );
        }
    }

    /// Without a guest, the tenant's addresses answer only if the operator has functions there.
    #[cold]
    fn turn_away(&mut self, link: &mut Link<'_>) {
        let answers = self.operator.iter().any(Option::is_some);
        for frame in self.frames.drain(..) {
            if !(answers && self.network.answer(link, &frame, &mut self.lane.counters)) {
                self.lane.counters.add(Counter::DropDetached, 1);
            }
            link.fabric.recycle(frame);
        }
    }

    /// Runs one burst of a protocol, and sends on what it built.
    #[inline(always)]
    fn run(&mut self, link: &mut Link<'_>, slot: usize, work: Work<'_, '_>) {
        let Some(Some(program)) = self.guest.programs.get_mut(slot) else {
            return;
        };
        link.fabric.refill();
        program.run(&mut self.lane, &mut link.fabric.outbox, work);
        if link.fabric.outbox.has_sent() {
            self.send_built(link);
        }
    }

    fn send_built(&mut self, link: &mut Link<'_>) {
        self.spare.extend(link.fabric.outbox.drain());
        for frame in self.spare.drain(..) {
            self.network.send(link, frame, &mut self.lane.counters);
        }
    }

    /// `last` is the claim that the frame before matched.
    #[inline(always)]
    fn taker(&self, frame: &Frame, last: &mut Option<Claim>) -> Taker {
        if frame.is(Frame::OPAQUE) || !frame.is(Frame::IPV4 | Frame::IPV6) {
            return Taker::Provider;
        }
        if matches!(frame.protocol, wire::PROTOCOL_ICMP | wire::PROTOCOL_ICMPV6) {
            let quoted = frame
                .quote()
                .filter(|_| crate::discovery::checksum_is_right(frame))
                .and(frame.flow());
            let claim = quoted
                .and_then(|(protocol, flow)| self.guest.claims.find(protocol, flow.local_port));
            return claim.map_or(Taker::Provider, |claim| Taker::Error(claim.slot));
        }
        let port = Ports::read(frame.transport(), 0)
            .map_or(0, |ports| u16::from_be_bytes(ports.destination));
        if !last.is_some_and(|claim| {
            claim.protocol == frame.protocol.into()
                && (claim.first_port..=claim.last_port).contains(&port)
        }) {
            *last = self.guest.claims.find(frame.protocol, port).copied();
        }
        last.map_or(Taker::Provider, |claim| Taker::Protocol(claim.slot))
    }

    /// Hands each run of frames with one taker to it, in order.
    fn deliver(&mut self, link: &mut Link<'_>) {
        let mut frames = std::mem::take(&mut self.frames);
        let (mut rest, mut last) = (&mut frames[..], None);
        while let Some(first) = rest.first() {
            let taker = self.taker(first, &mut last);
            let alike = rest
                .iter()
                .take(BURST)
                .skip(1)
                .take_while(|frame| self.taker(frame, &mut last) == taker)
                .count();
            let (run, after) = rest.split_at_mut(1 + alike);
            match taker {
                Taker::Protocol(slot) => self.run(link, slot as usize, Work::Packets(run)),
                Taker::Error(slot) => self.run(link, slot as usize, Work::Errors(run)),
                Taker::Provider => run
                    .iter_mut()
                    .for_each(|frame| self.take_unclaimed(link, frame)),
            }
            rest = after;
        }
        frames
            .drain(..)
            .for_each(|frame| link.fabric.recycle(frame));
        self.frames = frames;
    }

    fn take_unclaimed(&mut self, link: &mut Link<'_>, frame: &mut Frame) {
        if !self.network.answer(link, frame, &mut self.lane.counters) {
            self.pass_up(frame);
        }
    }

    #[inline(always)]
    pub fn may_need_ringing(&self) -> bool {
        self.lane.pushed | self.drained != 0
            || self
                .guest
                .nic
                .as_ref()
                .is_some_and(|nic| nic.may_need_ringing)
    }

    /// Rings the guest if it sleeps on a queue that has changed. A full fence must come first.
    pub fn ring(&mut self, ringer: &mut Ringer) {
        if let Some(nic) = &mut self.guest.nic {
            self.lane.counters.add(Counter::Wakeups, nic.ring(ringer));
        }
        let inbound = bits(std::mem::take(&mut self.lane.pushed), 0)
            .map(|queue| self.lane.inbound[queue].ring());
        let outbound = bits(std::mem::take(&mut self.drained), 0)
            .map(|queue| self.lane.outbound[queue].ring());
        let sleepers = inbound
            .chain(outbound)
            .filter(|ring| ring.take_guest_sleeps())
            .count();
        if let Some(call) = self.guest.call.as_ref().filter(|_| sleepers > 0) {
            ringer.ring(call.as_fd());
            self.lane.counters.add(Counter::Wakeups, 1);
        }
    }
}
