//! What goes out on a port: into its tunnel, then its checksums, then its tag.

use weft_abi::{Counter, Counters};
use weft_runtime::wire::Mac;
use weft_runtime::{Buffer, Frame};

use super::vxlan::{self, Peer, Tunnel};
use super::{NetworkId, Way, vlan};
use crate::discovery::Message;
use crate::fabric::{Fabric, Parcel};
use crate::switch::Switch;
use crate::tap::Point;

/// Ethernet's least, without the frame check sequence.
const SHORTEST_FRAME: usize = 60;
/// A shorter frame is summed sooner than a device is told how, and might be padded.
const SHORTEST_DELEGATED: usize = 128;

/// Each of these drops the frame if it fails.
impl Fabric {
    /// Sends a tenant's parsed frame, which has its Ethernet addresses.
    #[inline(always)]
    pub fn send_to_network(
        &mut self,
        (switch, now): (&Switch, u64),
        network: NetworkId,
        mut frame: Frame,
    ) -> Result<(), Counter> {
        // Linux takes VXLAN from anyone and on all its addresses, even from inside a tunnel.
        if !switch.overlay.is_empty() && vxlan::looks_like_vxlan(&mut frame) {
            return self.refuse(frame, Counter::DropForbidden);
        }
        if network.vni == 0 {
            return self.send_to_link(network, frame);
        }
        match switch.overlay.tunnel(network) {
            Some(tunnel) => self.send_to_peers((tunnel, now), network, frame),
            None => self.refuse(frame, Counter::DropNoRoute),
        }
    }

    /// A flood succeeds if any peer gets the frame.
    #[inline(never)]
    fn send_to_peers(
        &mut self,
        tunnel: (&Tunnel, u64),
        network: NetworkId,
        mut frame: Frame,
    ) -> Result<(), Counter> {
        let Some((last, others)) = tunnel.0.peers_for(&frame).split_last() else {
            return self.refuse(frame, Counter::DropNoRoute);
        };
        frame.finish_checksums();
        let mut outcome = Err(Counter::DropNoNeighbour);
        for peer in others {
            if let Some(copy) = self.take_buffer().map(|buffer| frame.copy_to(buffer)) {
                outcome = outcome.or(self.send_to_peer(tunnel, peer, network, copy));
            }
        }
        outcome.or(self.send_to_peer(tunnel, last, network, frame))
    }

    #[inline(always)]
    fn send_to_peer(
        &mut self,
        (tunnel, now): (&Tunnel, u64),
        peer: &Peer,
        network: NetworkId,
        mut frame: Frame,
    ) -> Result<(), Counter> {
        let lookup = peer.hop.look_up(now);
        if lookup.ask {
            self.tell(network, tunnel.question(peer), [0; 6]);
        }
        let Some(mac) = lookup.mac else {
            return self.refuse(frame, Counter::DropNoNeighbour);
        };
        tunnel.wrap(&mut frame, peer, mac);
        self.send_to_link(network, frame)
    }

    /// Asks after the next hops of the peers that are new.
    pub fn greet_peers(&mut self, switch: &Switch, now: u64) {
        for (network, question) in switch.overlay.questions(now) {
            self.tell(network, question, [0; 6]);
        }
    }

    /// Speaks for an endpoint. A message that is lost is asked for again.
    #[cold]
    pub(super) fn tell(&mut self, network: NetworkId, message: Message, to: Mac) {
        if let Some(buffer) = self.take_buffer() {
            let _ = self.send_to_link(network, message.write(buffer, to));
        }
    }

    /// Sends on the network's port and VLAN, outside any tunnel.
    #[inline(always)]
    pub(super) fn send_to_link(
        &mut self,
        network: NetworkId,
        mut frame: Frame,
    ) -> Result<(), Counter> {
        self.dress(network, &mut frame);
        self.send_to_port(network.port.into(), frame)
    }

    /// The same, for the first `count` of `frames`. It counts the drops.
    #[inline(always)]
    pub fn send_first_to_link(
        &mut self,
        network: NetworkId,
        frames: &mut Vec<Frame>,
        count: usize,
        counters: &mut Counters,
    ) {
        for frame in &mut frames[..count] {
            self.dress(network, frame);
        }
        if count == frames.len() && self.send_whole(network.port.into(), frames) {
            return;
        }
        for frame in frames.drain(..count) {
            let outcome = self.send_to_port(network.port.into(), frame);
            outcome.unwrap_or_else(|reason| counters.add(reason, 1));
        }
    }

    #[inline(always)]
    fn dress(&self, network: NetworkId, frame: &mut Frame) {
        let may_delegate = self.ports[usize::from(network.port)].has_offloads
            && frame.bytes().len() >= SHORTEST_DELEGATED;
        if may_delegate && frame.delegate_checksum() {
            frame.flags |= Frame::DELEGATED;
        }
        frame.finish_checksums();
        if network.vlan != 0 {
            vlan::tag(frame, network.vlan);
        }
        frame.pad(SHORTEST_FRAME);
    }

    /// Sends a frame as it is.
    #[inline(always)]
    pub fn send_to_port(&mut self, port: usize, mut frame: Frame) -> Result<(), Counter> {
        if frame.bytes().len() > self.ports[port].longest {
            return self.refuse(frame, Counter::DropTooBig);
        }
        frame.pad(SHORTEST_FRAME);
        self.sent_to_ports += 1;
        match &mut self.ports[port].way {
            Way::Own(queue) => {
                let taken = queue.send(frame, &mut self.outbox);
                self.taps.see(Point::Port(port, false), taken);
            }
            &mut Way::Through(worker) => self.post(worker, Parcel::Port(port as u32, frame))?,
        }
        Ok(())
    }

    /// Hands a port all the frames at one go, if it can take them so.
    #[inline(always)]
    fn send_whole(&mut self, port: usize, frames: &mut Vec<Frame>) -> bool {
        let sizes = SHORTEST_FRAME..=self.ports[port].longest;
        if let Way::Own(queue) = &mut self.ports[port].way
            && let Some(taken) = queue.send_all(frames, sizes, &mut self.outbox)
        {
            self.taps.see(Point::Port(port, false), taken);
            self.sent_to_ports += taken.len() as u64;
        }
        frames.is_empty()
    }

    /// Sends a wire's frames as they are. Returns how many were dropped on the way to the port.
    #[inline]
    pub fn send_all_to_port(&mut self, port: usize, frames: &mut Vec<Frame>) -> u64 {
        if self.send_whole(port, frames) {
            return 0;
        }
        let outcomes = frames.drain(..).map(|frame| self.send_to_port(port, frame));
        outcomes.filter(Result::is_err).count() as u64
    }

    #[inline]
    pub fn flush_ports(&mut self) {
        for port in &mut self.ports {
            if let Way::Own(queue) = &mut port.way {
                queue.flush(&mut self.outbox);
            }
        }
    }

    #[inline(always)]
    pub(super) fn refuse(&mut self, frame: Frame, reason: Counter) -> Result<(), Counter> {
        self.recycle(frame);
        Err(reason)
    }

    #[inline(always)]
    pub fn take_buffer(&mut self) -> Option<Buffer> {
        self.pool.take(&mut self.outbox)
    }
}
