//! Moves frames for one worker: to its lanes, and to and from the other workers.

use std::sync::Arc;

use rtrb::{Consumer, Producer, PushError, RingBuffer};
use weft_abi::Counter;
use weft_runtime::chain::Next;
use weft_runtime::{Frame, Outbox};

use crate::inbox::{Inboxes, QUOTA, Side};
use crate::pool::Pool;
use crate::port::Port;
use crate::sleep::Alarm;
use crate::switch::LaneId;
use crate::tap::Taps;

/// The most packets on their way from one worker to another.
pub const RING: usize = 2048;
/// Once a ring is half full, one lane may add no more than this to it.
const CROWDED_SHARE: u16 = 32;
/// Lanes are told apart by this many classes of their numbers.
const CLASSES: usize = 256;

/// A frame for another worker.
pub enum Parcel {
    Lane(u32, Side, Frame),
    Port(u32, Frame),
}

pub struct Neighbour {
    to: Producer<Parcel>,
    from: Consumer<Parcel>,
    alarm: Arc<Alarm>,
    /// Something was sent to it in this round.
    has_mail: bool,
    /// What each lane has added since the ring was last less than half full.
    crowd: Option<[u16; CLASSES]>,
}

impl Neighbour {
    /// A pair of rings between every two workers.
    pub fn connect(alarms: &[Arc<Alarm>]) -> Vec<Vec<Option<Self>>> {
        let row = |_| alarms.iter().map(|_| None).collect();
        let mut all: Vec<Vec<_>> = alarms.iter().map(row).collect();
        let end = |to, from, worker: usize| Self {
            to,
            from,
            alarm: alarms[worker].clone(),
            has_mail: false,
            crowd: None,
        };
        for (first, second) in
            (0..alarms.len()).flat_map(|first| (0..first).map(move |second| (first, second)))
        {
            let ((there, arrives), (back, returns)) =
                (RingBuffer::new(RING), RingBuffer::new(RING));
            all[first][second] = Some(end(there, returns, second));
            all[second][first] = Some(end(back, arrives, first));
        }
        all
    }

    #[inline]
    fn post(&mut self, payer: usize, parcel: Parcel) -> Result<(), Parcel> {
        self.has_mail = true;
        if self.to.write_chunk_uninit(RING / 2).is_ok() {
            self.crowd = None;
        } else {
            let added = &mut self.crowd.get_or_insert([0; _])[payer % CLASSES];
            if *added == CROWDED_SHARE {
                return Err(parcel);
            }
            *added += 1;
        }
        self.to
            .push(parcel)
            .map_err(|PushError::Full(parcel)| parcel)
    }
}

/// Room to work in. Each list is empty between uses, and has an inbox's capacity.
pub struct Scratch {
    pub arrivals: Vec<Frame>,
    pub incoming: Vec<Frame>,
    pub outgoing: Vec<Frame>,
    pub exits: Vec<Next>,
}

pub struct Fabric {
    pub worker: usize,
    pub outbox: Box<Outbox>,
    pub inboxes: Inboxes,
    pub ports: Vec<Port>,
    /// By worker; nothing for this one.
    neighbours: Vec<Option<Neighbour>>,
    pub scratch: Scratch,
    pub pool: Arc<Pool>,
    pub taps: Taps,
    /// What to add to the worker's clock to get the host's, which runs on across restarts.
    pub epoch: u64,
    /// The lane that is being visited.
    pub visiting: Option<usize>,
    /// How many frames have ever been given to this worker's ports.
    pub sent_to_ports: u64,
}

impl Fabric {
    pub fn new(
        worker: usize,
        pool: Arc<Pool>,
        ports: Vec<Port>,
        neighbours: Vec<Option<Neighbour>>,
    ) -> Self {
        let [arrivals, incoming, outgoing] = [(); 3].map(|()| Vec::with_capacity(QUOTA));
        Self {
            worker,
            outbox: Box::default(),
            inboxes: Inboxes::default(),
            ports,
            neighbours,
            scratch: Scratch {
                arrivals,
                incoming,
                outgoing,
                exits: Vec::with_capacity(QUOTA),
            },
            pool,
            taps: Taps::default(),
            epoch: 0,
            visiting: None,
            sent_to_ports: 0,
        }
    }

    #[inline(always)]
    pub fn recycle(&mut self, frame: Frame) {
        self.pool.recycle(&mut self.outbox, frame.into_buffer());
    }

    #[inline]
    pub fn refill(&mut self) {
        self.pool.refill(&mut self.outbox);
    }

    /// On an error the frame has been dropped, for that reason. The lane counts its own drops.
    #[inline(always)]
    pub fn send_to_lane(&mut self, lane: LaneId, frame: Frame) -> Result<(), Counter> {
        self.send_to_side(lane, Side::Outside, frame)
    }

    #[inline(always)]
    pub fn send_to_side(&mut self, lane: LaneId, side: Side, frame: Frame) -> Result<(), Counter> {
        if lane.worker != self.worker {
            return self.post(lane.worker, Parcel::Lane(lane.index as u32, side, frame));
        }
        self.keep(lane.index, side, frame);
        if self.visiting.is_some_and(|sender| sender != lane.index) {
            self.inboxes.press(lane.index);
        }
        Ok(())
    }

    /// Puts a frame in the inbox of one of this worker's lanes.
    #[inline(always)]
    pub fn keep(&mut self, lane: usize, side: Side, frame: Frame) {
        if let Err(frame) = self.inboxes.push(lane, side, frame) {
            self.recycle(frame);
        }
    }

    /// Like [`Fabric::send_to_lane`], for the first `count` of `frames` and a lane of this worker.
    #[inline(always)]
    pub fn keep_first(&mut self, lane: usize, frames: &mut Vec<Frame>, count: usize) {
        let refused = self.inboxes.push_first(lane, Side::Outside, frames, count);
        frames
            .drain(..refused)
            .for_each(|frame| self.recycle(frame));
        if self.visiting.is_some_and(|sender| sender != lane) {
            self.inboxes.press(lane);
        }
    }

    pub fn post(&mut self, worker: usize, parcel: Parcel) -> Result<(), Counter> {
        let (Parcel::Lane(target, ..) | Parcel::Port(target, _)) = parcel;
        let payer = self.visiting.unwrap_or(target as usize);
        let posted = match &mut self.neighbours[worker] {
            Some(neighbour) => neighbour.post(payer, parcel),
            None => Err(parcel),
        };
        posted.map_err(|(Parcel::Lane(.., frame) | Parcel::Port(_, frame))| {
            self.recycle(frame);
            Counter::DropCongested
        })
    }

    /// Takes all that the other workers have sent so far, and returns how much that was.
    #[inline]
    pub fn gather_parcels(&mut self) -> usize {
        let mut total = 0;
        for worker in 0..self.neighbours.len() {
            let count = self.neighbours[worker]
                .as_ref()
                .map_or(0, |other| other.from.slots());
            for _ in 0..count {
                match self.neighbours[worker]
                    .as_mut()
                    .map(|other| other.from.pop())
                {
                    Some(Ok(Parcel::Lane(lane, side, frame))) => {
                        self.keep(lane as usize, side, frame)
                    }
                    // The port is this worker's, and counts its own drops.
                    Some(Ok(Parcel::Port(port, frame))) => {
                        _ = self.send_to_port(port as usize, frame)
                    }
                    _ => break,
                }
            }
            total += count;
        }
        total
    }

    /// Ends a round: sends what waits for the ports, and wakes the workers that have mail.
    #[inline]
    pub fn flush(&mut self) {
        self.flush_ports();
        for neighbour in self.neighbours.iter_mut().flatten() {
            if std::mem::take(&mut neighbour.has_mail) {
                neighbour.alarm.wake();
            }
        }
    }
}
