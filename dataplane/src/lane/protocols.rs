//! Runs a lane's protocols: on the frames that they claim, their queues and their timers.

use weft_abi::control::{Claim, RAW_SLOT};

use weft_abi::{Counter, Plain};
use weft_runtime::wire::{self, Ports};
use weft_runtime::{Frame, Outbox, Work};

use super::network::Link;
use super::{LaneState, bits};
use crate::dpdk::BURST;

/// Where a frame goes once the functions have passed it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Taker {
    Protocol(u32),
    Error(u32),
    Provider,
}

impl LaneState {
    /// Runs a burst of each kind of work, and leaves `frames` empty.
    #[inline(always)]
    pub(super) fn run_protocols(
        &mut self,
        link: &mut Link<'_>,
        frames: &mut Vec<Frame>,
        ready: u64,
    ) {
        if !frames.is_empty() {
            self.deliver(link, frames);
        }
        let progress = |state: &Self| {
            [Counter::Sent, Counter::Consumed].map(|counter| state.lane.counters.get(counter))
        };
        let [sent, consumed] = progress(self);
        for queue in bits(ready, self.next_queue) {
            match self.guest.consumers[queue] {
                slot if slot == RAW_SLOT as u8 => self.run_raw(link, queue),
                slot => self.run(link, slot.into(), Work::Queue(queue)),
            }
            self.drained |= 1 << queue;
            self.next_queue = (queue as u32 + 1) % 64;
            let [sent_now, consumed_now] = progress(self);
            if sent_now - sent >= Outbox::SENT as u64
                || consumed_now - consumed >= self.account.burst as u64
            {
                break;
            }
        }
        for slot in bits(self.protocols, 0) {
            let (now, program) = (self.lane.now, self.guest.programs[slot].as_mut());
            let due = program.and_then(|program| program.slot.timers.next_due());
            if due.is_some_and(|due| due <= now) {
                self.run(link, slot, Work::Timers);
            }
            let program = self.guest.programs[slot].as_ref();
            if program.is_some_and(|program| program.slot.deferred) {
                self.run(link, slot, Work::Flush);
            }
        }
    }

    /// Runs one burst of a protocol, and sends on what it built.
    #[inline(always)]
    fn run(&mut self, link: &mut Link<'_>, slot: usize, work: Work<'_>) {
        let Some(Some(program)) = self.guest.programs.get_mut(slot) else {
            return;
        };
        link.fabric.refill();

        program.run(&mut self.lane, &mut link.fabric.outbox, work);

        if link.fabric.outbox.has_sent() {
            self.send_built(link);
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
    fn deliver(&mut self, link: &mut Link<'_>, frames: &mut Vec<Frame>) {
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
    }

    fn take_unclaimed(&mut self, link: &mut Link<'_>, frame: &mut Frame) {
        if !self.answer(link, frame) {
            self.pass_up(frame);
        }
    }
}
