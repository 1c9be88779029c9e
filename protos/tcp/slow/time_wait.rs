//! Connections in TIME_WAIT. They are kept outside the arena, and the oldest makes way.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use super::machine::Machine;
use super::segment::{self, Offer, Segment, is_after};
use crate::tcp::layout::FlowKey;

const LIFETIME: Duration = Duration::from_secs(60);
const MOST: usize = 32_768;
/// After this long the timestamp clock has ticked, so PAWS tells old segments from new ones.
const REUSE_AFTER: Duration = Duration::from_millis(10);
/// Puts a new connection's numbers beyond any that the old one's window could take.
const SEQUENCE_GAP: u32 = 1 << 20;

#[derive(Clone, Copy)]
pub struct Remnant {
    pub since: Duration,
    pub snd_nxt: u32,
    pub rcv_nxt: u32,
    /// The peer's last, if it sent any.
    pub timestamp: Option<u32>,
}

impl Remnant {
    pub fn may_be_reused(&self, now: Duration) -> bool {
        self.timestamp.is_some() && now >= self.since + REUSE_AFTER
    }

    /// `fresh`, or a later number if the old connection used that one.
    pub fn next_sequence(&self, fresh: u32) -> u32 {
        let least = self.snd_nxt.wrapping_add(SEQUENCE_GAP);
        if is_after(fresh, least) { fresh } else { least }
    }
}

#[derive(Default)]
pub struct TimeWait {
    remnants: HashMap<FlowKey, Remnant>,
    /// Oldest first. An entry is stale if its flow has been opened again.
    order: VecDeque<(Duration, FlowKey)>,
}

impl TimeWait {
    pub fn len(&self) -> usize {
        self.remnants.len()
    }

    pub fn get(&self, key: &FlowKey) -> Option<Remnant> {
        self.remnants.get(key).copied()
    }

    pub fn remove(&mut self, key: &FlowKey) -> Option<Remnant> {
        self.remnants.remove(key)
    }

    pub fn insert(&mut self, key: FlowKey, remnant: Remnant) {
        if self.order.len() == MOST {
            self.drop_oldest();
        }
        self.order.push_back((remnant.since, key));
        self.remnants.insert(key, remnant);
    }

    /// Rounded up to a second, so that one wake-up clears many.
    pub fn next_due(&self) -> Option<Duration> {
        let &(since, _) = self.order.front()?;
        Some(Duration::from_secs((since + LIFETIME).as_secs() + 1))
    }

    pub fn expire(&mut self, now: Duration) {
        while self.next_due().is_some_and(|due| due <= now) {
            self.drop_oldest();
        }
    }

    fn drop_oldest(&mut self) {
        if let Some((since, key)) = self.order.pop_front()
            && self.get(&key).is_some_and(|remnant| remnant.since == since)
        {
            self.remnants.remove(&key);
        }
    }
}

impl Machine<'_> {
    /// Deals with a segment of a flow in TIME_WAIT. Returns false for a SYN that may open it
    /// again, by RFC 6191. A reset is ignored, by RFC 1337.
    pub fn answer_in_time_wait(&mut self, segment: &Segment<'_>, remnant: Remnant) -> bool {
        let Segment { key, header, .. } = segment;
        let is_newer = match (segment.offer.timestamp, remnant.timestamp) {
            (Some(new), Some(old)) if new != old => is_after(new, old),
            _ => is_after(header.sequence_number, remnant.rcv_nxt.wrapping_sub(1)),
        };
        if header.syn && !header.ack && !header.rst && is_newer {
            return false;
        }
        // Answering a bare acknowledgement could start an endless exchange.
        if !header.rst && (header.syn || header.fin || !segment.payload.is_empty()) {
            let offer = Offer {
                timestamp: remnant.timestamp.map(|_| self.timestamp(key)),
                ..Offer::default()
            };
            let ack = segment::header(key, remnant.snd_nxt, Some(remnant.rcv_nxt));
            let echo = remnant.timestamp.unwrap_or(0);
            self.transmit(key, segment::with_options(ack, &offer, echo), None);
        }
        true
    }
}
