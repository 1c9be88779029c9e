//! Whole frames to and from a guest's own network stack: over virtio-net, or the raw queues.
//!
//! The link ends here. The guest's questions about it are answered on the spot, and its packets
//! are routed like a handler's.

use weft_abi::Counter;
use weft_abi::queue::RAW_QUEUE;
use weft_runtime::Frame;
use weft_runtime::wire::Mac;

use super::network::Link;
use super::{LaneState, bits, source};
use crate::chain::Owner;
use crate::dhcp;
use crate::discovery::Message;

/// What the guest is told for every address but its own.
pub const ANY_NEIGHBOUR: Mac = *b"\x02weft\x00";

impl LaneState {
    /// Gives the guest a copy of the frame.
    #[inline]
    pub(super) fn pass_up(&mut self, frame: &mut Frame) {
        let counters = &mut self.lane.counters;
        if let Some(nic) = &mut self.guest.nic {
            return counters.add(nic.give(frame).err().unwrap_or(Counter::Pushed), 1);
        }
        if !self.lane.inbound[RAW_QUEUE as usize].ring().is_open() {
            return counters.add(Counter::DropUnclaimed, 1);
        }
        frame.finish_checksums();
        // The lane counts a failure.
        let _ = self
            .lane
            .push(RAW_QUEUE as usize, frame.bytes().len(), |entry| {
                _ = entry.write_bytes(0, frame.bytes())
            });
    }

    /// True if a parsed frame of the guest's is to be sent. Any other is answered, or counted.
    #[inline(always)]
    fn may_leave(&mut self, link: &mut Link<'_>, frame: &Frame) -> bool {
        let wants_lease = self.guest.nic.is_some() && dhcp::is_request(frame);
        if wants_lease || Message::read(frame).is_some() {
            self.answer_guest(link, frame);
            return false;
        }
        let outcome = source::check(frame, &self.network, Owner::Guest, self.lane.mtu as usize);
        (self.lane.counters).add(outcome.err().unwrap_or(Counter::Sent), 1);
        outcome.is_ok()
    }

    #[cold]
    fn answer_guest(&mut self, link: &mut Link<'_>, frame: &Frame) {
        let Some(buffer) = link.fabric.outbox.take() else {
            return self.lane.counters.add(Counter::DropNoBuffer, 1);
        };
        // A question without a sender checks that an address is free, and silence says that it is.
        let wants_answer = |message: &Message| {
            message.is_question
                && !message.sender.is_unspecified()
                && message.sender != message.target
                && !self.network.owns(message.target)
        };
        let lease = self.guest.nic.as_ref().and_then(|nic| nic.lease.as_ref());
        let answer = match (Message::read(frame), lease) {
            (Some(question), _) if wants_answer(&question) => Ok(question
                .answer(ANY_NEIGHBOUR)
                .write(buffer, question.sender_mac)),
            (None, Some(lease)) => lease.answer(frame, ANY_NEIGHBOUR, buffer),
            _ => Err(buffer),
        };
        match answer {
            Ok(mut answer) => {
                self.pass_up(&mut answer);
                link.fabric.recycle(answer);
            }
            Err(buffer) => link.fabric.recycle(Frame::new(buffer, 0)),
        }
    }

    /// Takes a burst of frames. `next` fills and parses one, or returns false if there is none.
    #[inline(always)]
    fn take_burst(
        &mut self,
        link: &mut Link<'_>,
        mut next: impl FnMut(&mut Self, &mut Frame) -> Result<bool, Counter>,
    ) {
        link.fabric.refill();
        // Each is filled where it lies: moving a frame that has just been written stalls the CPU.
        let mut frames = std::mem::take(&mut link.fabric.scratch.outgoing);
        for _ in 0..self.lane.burst {
            let Some(buffer) = link.fabric.outbox.take() else {
                break;
            };
            let frame = frames.push_mut(Frame::whole(buffer));
            let outcome = next(self, frame);
            match outcome {
                Ok(true) => self.lane.counters.add(Counter::Consumed, 1),
                Ok(false) => {}
                Err(reason) => self.lane.counters.add(reason, 1),
            }
            if outcome != Ok(true) || !self.may_leave(link, frame) {
                frames
                    .pop()
                    .into_iter()
                    .for_each(|frame| link.fabric.recycle(frame));
            }
            if matches!(outcome, Ok(false) | Err(Counter::DropQueueCorrupt)) {
                break;
            }
        }
        link.fabric.scratch.outgoing = frames;
        self.send_built(link);
    }

    /// A visit to a lane whose guest has a virtio-net device.
    #[inline(never)]
    pub(super) fn run_nic(&mut self, link: &mut Link<'_>, frames: &mut Vec<Frame>, ready: u64) {
        let (Some(nic), counters) = (&mut self.guest.nic, &mut self.lane.counters) else {
            return;
        };
        nic.expect_to_give(frames.len());
        for frame in frames.iter_mut() {
            if !self.network.answer_discovery(link, frame, counters) {
                counters.add(nic.give(frame).err().unwrap_or(Counter::Pushed), 1);
            }
        }
        frames
            .drain(..)
            .for_each(|frame| link.fabric.recycle(frame));

        for queue in bits(ready, self.next_queue).take(2) {
            self.next_queue = (queue as u32 + 1) % 64;
            if let Some(nic) = &mut self.guest.nic {
                nic.expect_to_take(queue, self.lane.burst);
            }
            self.take_burst(link, |state, frame| {
                let nic = state.guest.nic.as_mut();
                nic.map_or(Ok(false), |nic| nic.take(queue, frame))
            });
        }
        self.guest.nic.iter_mut().for_each(|nic| nic.publish());
    }

    /// Sends a burst from an outbound queue that holds frames.
    #[inline(never)]
    pub(super) fn run_raw(&mut self, link: &mut Link<'_>, queue: usize) {
        self.take_burst(link, |state, frame| {
            let consumer = &mut state.lane.outbound[queue];
            let Ok(entry) = consumer.peek() else {
                state.guest.outbound &= !(1 << queue);
                return Err(Counter::DropQueueCorrupt);
            };
            let Some(entry) = entry else {
                return Ok(false);
            };
            let copied = frame.share().copy_from(0, entry);
            consumer.advance(entry);
            copied.ok_or(Counter::DropTooBig)?;
            frame.truncate(entry.len());
            frame.parse().ok_or(Counter::DropMalformed)?;
            Ok(true)
        });
        self.lane.outbound[queue].release();
    }
}
