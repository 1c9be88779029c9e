//! What comes in on a port: its network, and then its tenant, this host's endpoint, or a wire.

use std::sync::Once;

use weft_abi::{Address, Counter, Plain};
use weft_runtime::Frame;
use weft_runtime::wire::{Ethernet, Mac, PROTOCOL_ICMPV6};

use super::vxlan::Endpoint;
use super::{NetworkId, Way, vlan};
use crate::discovery::{self, Message};
use crate::dpdk::BURST;
use crate::fabric::Fabric;
use crate::switch::{Member, Switch, WireEnd};
use crate::tap::Point;

/// Whom a frame is for.
struct Label {
    ethernet: Ethernet,
    address: Address,
    /// ARP and neighbour discovery go by the address that they are about.
    message: Option<Message>,
}

impl Label {
    /// Parses the frame.
    #[inline(always)]
    fn read(frame: &mut Frame) -> Result<Self, Counter> {
        let ethernet = (frame.parse()).and_then(|()| Ethernet::read(frame.bytes(), 0));
        let ethernet = ethernet.ok_or(Counter::DropMalformed)?;
        let message = Message::read(frame);
        let address = message
            .map(|message| message.target)
            .or_else(|| Some(frame.ip()?.destination));
        Ok(Self {
            ethernet,
            address: address.ok_or(Counter::DropNoTenant)?,
            message,
        })
    }

    #[inline(always)]
    fn suits(&self, mac: Mac) -> bool {
        self.message.is_some() || self.ethernet.destination == mac
    }

    #[inline(always)]
    fn owner<'s>(&self, switch: &'s Switch, network: NetworkId) -> Option<&'s Member> {
        (switch.owner(Some(network), self.address)).filter(|owner| self.suits(owner.mac))
    }
}

/// The tenant of an untagged IP packet that is not neighbour discovery, as most are.
#[inline(always)]
fn plain_owner<'s>(switch: &'s Switch, port: usize, frame: &mut Frame) -> Option<&'s Member> {
    frame.parse()?;
    let ip = frame.ip().filter(|_| frame.protocol != PROTOCOL_ICMPV6)?;
    let network = NetworkId {
        port: port as u16,
        vlan: 0,
        vni: 0,
    };
    let owner = switch.owner(Some(network), ip.destination)?;
    (Ethernet::read(frame.bytes(), 0)?.destination == owner.mac).then_some(owner)
}

/// The reason to drop a frame above the MTU that did not arrive whole.
#[cold]
fn cut_short(frame: &Frame) -> Counter {
    static WARNING: Once = Once::new();
    if frame.is(Frame::FROM_KERNEL) {
        WARNING.call_once(|| {
            log::warn!(
                "Linux hands a port frames above its MTU, which are dropped: run `ethtool -K DEV \
                 gro off` on its interface, and `ethtool -K DEV tso off` on a veth's other end"
            )
        });
    }
    Counter::DropTooBig
}

impl Fabric {
    /// Takes a burst from each port. Returns how many frames came, and whether more may wait.
    #[inline]
    pub fn gather_ports(&mut self, switch: &Switch) -> (usize, bool) {
        let (mut total, mut has_more) = (0, false);
        for port in 0..self.ports.len() {
            if let Way::Own(queue) = &mut self.ports[port].way {
                queue.receive(&mut self.scratch.arrivals, &mut self.outbox);
            }
            let count = self.scratch.arrivals.len();
            if count > 0 {
                (total, has_more) = (total + count, has_more || count >= BURST / 2);
                (self.taps).see(Point::Port(port, true), &self.scratch.arrivals);
                self.switch_arrivals(switch, port);
            }
        }
        (total, has_more)
    }

    fn switch_arrivals(&mut self, switch: &Switch, port: usize) {
        let mut arrivals = std::mem::take(&mut self.scratch.arrivals);
        let whole = switch.wire(port).filter(|wire| wire.has_whole_port);
        if let Some((wire, lane)) = whole.and_then(|wire| Some((wire, wire.lane_on(self.worker)?)))
        {
            let count = arrivals.len();
            self.inboxes
                .push_first(lane, wire.side, &mut arrivals, count);
            arrivals.drain(..).for_each(|frame| self.recycle(frame));
        } else {
            self.switch_each(switch, port, &mut arrivals);
        }
        self.scratch.arrivals = arrivals;
    }

    #[inline(never)]
    fn switch_each(&mut self, switch: &Switch, port: usize, arrivals: &mut Vec<Frame>) {
        // All are looked at before any is moved, so that their cache misses overlap.
        let mut lanes = [None; BURST];
        for (frame, lane) in arrivals.iter_mut().zip(&mut lanes) {
            let owner = plain_owner(switch, port, frame);
            *lane = owner.map(|owner| owner.lane_for(frame));
        }
        for (index, frame) in arrivals.drain(..).enumerate() {
            let outcome = match lanes.get(index).copied().flatten() {
                Some(lane) => self.send_to_lane(lane, frame),
                None => self.switch_in(switch, port, frame),
            };
            if let (Err(reason), Way::Own(queue)) = (outcome, &mut self.ports[port].way) {
                queue.counters.add(reason, 1);
            }
        }
    }

    #[inline(never)]
    fn switch_in(&mut self, switch: &Switch, port: usize, mut frame: Frame) -> Result<(), Counter> {
        let tag = vlan::untag(&mut frame);
        let network = NetworkId {
            port: port as u16,
            vlan: tag.map_or(0, vlan::id),
            vni: 0,
        };
        let reason = match Label::read(&mut frame) {
            Ok(label) => {
                if let Some(owner) = label.owner(switch, network) {
                    return self.hand_to(owner, &label, frame);
                }
                let endpoint = switch.overlay.endpoint(network, label.address);
                if let Some(endpoint) = endpoint.filter(|endpoint| label.suits(endpoint.mac)) {
                    return self.reach_endpoint(switch, (network, endpoint), &label, frame);
                }
                Counter::DropNoTenant
            }
            Err(_) if frame.bytes().len() > self.ports[port].longest => cut_short(&frame),
            Err(reason) => reason,
        };
        match switch.wire(port) {
            Some(wire) => self.offer_to_wire(wire, tag, frame),
            None => self.refuse(frame, reason),
        }
    }

    #[inline(always)]
    fn hand_to(&mut self, owner: &Member, label: &Label, frame: Frame) -> Result<(), Counter> {
        let Some(message) = label.message else {
            return self.send_to_lane(owner.lane_for(&frame), frame);
        };
        // Each lane keeps its own neighbours, and any of them may have asked.
        for &lane in owner.lanes[1..].iter().filter(|_| !message.is_question) {
            let copy = self.take_buffer().map(|buffer| frame.copy_to(buffer));
            let _ = copy.map(|copy| self.send_to_lane(lane, copy));
        }
        self.send_to_lane(owner.lanes[0], frame)
    }

    /// Nothing that comes out of a tunnel goes anywhere but to a tenant of that tunnel.
    #[inline(never)]
    fn reach_endpoint(
        &mut self,
        switch: &Switch,
        (underlay, endpoint): (NetworkId, &Endpoint),
        label: &Label,
        mut frame: Frame,
    ) -> Result<(), Counter> {
        if label.message.is_some() || discovery::is_ping(&frame) {
            self.answer_for((underlay, endpoint), label, &frame);
            self.recycle(frame);
            return Ok(());
        }
        let found = (switch.overlay.unwrap(underlay, &mut frame)).and_then(|network| {
            let label = Label::read(&mut frame)?;
            let owner = label.owner(switch, network);
            Ok((owner.ok_or(Counter::DropNoTenant)?, label))
        });
        match found {
            Ok((owner, label)) => self.hand_to(owner, &label, frame),
            Err(reason) => self.refuse(frame, reason),
        }
    }

    #[cold]
    fn answer_for(
        &mut self,
        (network, endpoint): (NetworkId, &Endpoint),
        label: &Label,
        frame: &Frame,
    ) {
        if let Some(message) = &label.message {
            endpoint.hear(message);
            if message.is_question {
                self.tell(network, message.answer(endpoint.mac), message.sender_mac);
            }
        } else if let Some((ip, buffer)) = frame.ip().and_then(|ip| Some((ip, self.take_buffer()?)))
        {
            let mut answer = discovery::answer_ping(frame, ip, buffer);
            answer.set_macs(label.ethernet.source, endpoint.mac);
            let _ = self.send_to_link(network, answer);
        }
    }

    /// A flow stays with the worker whose queue it came in on, if the wire has a lane there.
    fn offer_to_wire(
        &mut self,
        wire: &WireEnd,
        tag: Option<u16>,
        mut frame: Frame,
    ) -> Result<(), Counter> {
        let lane = wire.member.lane_for(&frame);
        if let Some(control) = tag {
            let origin = frame.flags & Frame::FROM_KERNEL;
            frame.finish_checksums();
            vlan::tag(&mut frame, control);
            (frame.flags, frame.protocol, frame.transport_at) = (origin, 0, 0);
        }
        match wire.lane_on(self.worker) {
            Some(lane) => self.keep(lane, wire.side, frame),
            None => self.send_to_side(lane, wire.side, frame)?,
        }
        Ok(())
    }
}
