//! Moves frames for one worker: in from its ports, and on to lanes, ports and other workers.

use std::sync::Arc;

use rtrb::{Consumer, Producer, PushError};
use weft_abi::{Counter, Plain};
use weft_runtime::wire::Ethernet;
use weft_runtime::{Frame, Outbox};

use crate::discovery::Message;
use crate::dpdk::{self, BURST};
use crate::pool::Pool;
use crate::sleep::Alarm;
use crate::switch::{LaneId, Switch};

/// The most packets that wait for one lane.
pub const QUOTA: usize = 512;
/// The most packets on their way from one worker to another.
pub const RING: usize = 2048;
/// Ethernet's least, without the frame check sequence.
const SHORTEST_FRAME: usize = 60;

/// A frame for another worker.
pub enum Parcel {
    Lane(u32, Frame),
    Port(u32, Frame),
}

pub struct Inbox {
    pub frames: Vec<Frame>,
    /// Frames that were dropped since the lane last looked.
    pub over_quota: u64,
}

pub struct Neighbour {
    pub to: Producer<Parcel>,
    pub from: Consumer<Parcel>,
    pub alarm: Arc<Alarm>,
    /// Something was sent to it in this round.
    pub has_mail: bool,
}

pub enum Port {
    Own(Box<dpdk::Queue>),
    /// The port has too few queues, so this other worker sends for us.
    Through(usize),
}

pub struct Fabric {
    pub worker: usize,
    pub outbox: Box<Outbox>,
    pub inboxes: Vec<Inbox>,
    pub ports: Vec<Port>,
    /// By worker; nothing for this one.
    pub neighbours: Vec<Option<Neighbour>>,
    /// Empty between uses.
    pub arrivals: Vec<Frame>,
    pub pool: Arc<Pool>,
}

impl Fabric {
    #[inline(always)]
    pub fn recycle(&mut self, frame: Frame) {
        self.pool.recycle(&mut self.outbox, frame.into_buffer());
    }

    #[inline]
    pub fn refill(&mut self) {
        self.pool.refill(&mut self.outbox);
    }

    /// On an error the frame has been dropped, for that reason.
    #[inline(always)]
    pub fn send_to_lane(&mut self, lane: LaneId, frame: Frame) -> Result<(), Counter> {
        if lane.worker != self.worker {
            return self.post(lane.worker, Parcel::Lane(lane.index as u32, frame));
        }
        let inbox = &mut self.inboxes[lane.index];
        if inbox.frames.len() < QUOTA {
            inbox.frames.push(frame);
        } else {
            inbox.over_quota += 1;
            self.recycle(frame);
        }
        Ok(())
    }

    #[inline]
    pub fn send_to_port(&mut self, port: usize, mut frame: Frame) -> Result<(), Counter> {
        frame.finish_checksums();
        frame.pad(SHORTEST_FRAME);
        match &mut self.ports[port] {
            Port::Own(queue) => queue.send(frame),
            &mut Port::Through(worker) => self.post(worker, Parcel::Port(port as u32, frame))?,
        }
        Ok(())
    }

    fn post(&mut self, worker: usize, parcel: Parcel) -> Result<(), Counter> {
        let pushed = match &mut self.neighbours[worker] {
            Some(neighbour) => {
                neighbour.has_mail = true;
                neighbour.to.push(parcel)
            }
            None => Err(PushError::Full(parcel)),
        };
        pushed.map_err(
            |PushError::Full(Parcel::Lane(_, frame) | Parcel::Port(_, frame))| {
                self.recycle(frame);
                Counter::DropCongested
            },
        )
    }

    /// Takes what the ports and the other workers have. Returns true if there was anything.
    #[inline]
    pub fn gather(&mut self, switch: &Switch) -> bool {
        let mut busy = false;
        for port in 0..self.ports.len() {
            if let Port::Own(queue) = &mut self.ports[port] {
                queue.receive(&mut self.arrivals);
            }
            if !self.arrivals.is_empty() {
                busy = true;
                self.switch_arrivals(switch, port);
            }
        }
        for worker in 0..self.neighbours.len() {
            for _ in 0..2 * BURST {
                let Some(Ok(parcel)) = self.neighbours[worker]
                    .as_mut()
                    .map(|neighbour| neighbour.from.pop())
                else {
                    break;
                };
                busy = true;
                // Both destinations are this worker's, where drops are counted on the spot.
                let _ = match parcel {
                    Parcel::Lane(index, frame) => self.send_to_lane(
                        LaneId {
                            worker: self.worker,
                            index: index as usize,
                        },
                        frame,
                    ),
                    Parcel::Port(port, frame) => self.send_to_port(port as usize, frame),
                };
            }
        }
        busy
    }

    fn switch_arrivals(&mut self, switch: &Switch, port: usize) {
        let mut arrivals = std::mem::take(&mut self.arrivals);
        for frame in arrivals.drain(..) {
            if let (Err(reason), Port::Own(queue)) =
                (self.switch_in(switch, port, frame), &mut self.ports[port])
            {
                queue.counters.add(reason, 1);
            }
        }
        self.arrivals = arrivals;
    }

    #[inline(always)]
    fn switch_in(&mut self, switch: &Switch, port: usize, mut frame: Frame) -> Result<(), Counter> {
        let Some(ethernet) = frame
            .parse()
            .and_then(|()| Ethernet::read(frame.bytes(), 0))
        else {
            self.recycle(frame);
            return Err(Counter::DropMalformed);
        };
        let message = Message::read(&frame);
        let address = message
            .map(|message| message.target)
            .or_else(|| Some(frame.ip()?.destination));
        let owner = address.and_then(|address| switch.owner(Some(port), address));
        let Some(owner) =
            owner.filter(|owner| message.is_some() || ethernet.destination == owner.mac)
        else {
            self.recycle(frame);
            return Err(Counter::DropNoTenant);
        };
        match message {
            None => return self.send_to_lane(owner.lane_for(&frame), frame),
            // Each lane keeps its own neighbours, and any of them may have asked.
            Some(Message {
                is_question: false, ..
            }) => {
                self.refill();
                for &lane in &owner.lanes[1..] {
                    let copy = self.outbox.take().map(|buffer| frame.copy_to(buffer));
                    let _ = copy.map(|copy| self.send_to_lane(lane, copy));
                }
            }
            Some(_) => {}
        }
        self.send_to_lane(owner.lanes[0], frame)
    }

    /// Ends a round: sends what waits for the ports, and wakes the workers that have mail.
    #[inline]
    pub fn flush(&mut self) {
        for port in &mut self.ports {
            if let Port::Own(queue) = port {
                queue.flush();
            }
        }
        for neighbour in self.neighbours.iter_mut().flatten() {
            if std::mem::take(&mut neighbour.has_mail) {
                neighbour.alarm.wake();
            }
        }
    }
}
