//! A worker's side of the ports: what comes in is switched to lanes, and what goes out is finished.

use std::io;
use std::sync::Arc;

use weft_abi::{Counter, Counters, Plain};
use weft_runtime::Frame;
use weft_runtime::wire::Ethernet;

use crate::discovery::Message;
use crate::dpdk::{self, BURST};
use crate::fabric::{Fabric, Parcel};
use crate::pool::Pool;
use crate::settings::Settings;
use crate::switch::{Switch, WireEnd};
use crate::tap::Point;

/// Ethernet's least, without the frame check sequence.
const SHORTEST_FRAME: usize = 60;

pub enum Port {
    Own(Box<dpdk::Queue>),
    /// The port has too few queues, so this other worker sends for us.
    Through(usize),
}

/// The pool, and each worker's view of the ports. The workers hold up to `buffers` themselves.
pub fn open(settings: &Settings, buffers: usize) -> io::Result<(Arc<Pool>, Vec<Vec<Port>>)> {
    let workers = settings.workers.len();
    let buffers = buffers + workers * settings.ports.len() * dpdk::QUEUE_BUFFERS;
    let mut views: Vec<Vec<Port>> = (0..workers).map(|_| Vec::new()).collect();
    if settings.ports.is_empty() {
        return Ok((Arc::new(Pool::plain(buffers)?), views));
    }
    let start = || dpdk::start(&settings.ports, &settings.dpdk_arguments, buffers);
    // DPDK pins the thread that starts it.
    let pool = std::thread::scope(|scope| scope.spawn(start).join())
        .map_err(|_| io::Error::other("DPDK did not start"))??;
    for port in &settings.ports {
        let mut queues = dpdk::open(port, pool, workers)?.into_iter();
        let count = queues.len().max(1);
        for (worker, view) in views.iter_mut().enumerate() {
            let own = queues.next().map(|queue| Port::Own(Box::new(queue)));
            view.push(own.unwrap_or(Port::Through(worker % count)));
        }
    }
    Ok((Arc::new(Pool::Dpdk(pool)), views))
}

impl Fabric {
    /// True if one of this worker's ports cannot wake it.
    pub fn must_poll_ports(&self) -> bool {
        self.ports.iter().any(|port| matches!(port, Port::Own(_)))
    }

    pub fn port_counters(&self, port: usize) -> Counters {
        match self.ports.get(port) {
            Some(Port::Own(queue)) => queue.counters,
            _ => Counters::default(),
        }
    }

    #[inline]
    pub fn send_to_port(&mut self, port: usize, mut frame: Frame) -> Result<(), Counter> {
        frame.finish_checksums();
        frame.pad(SHORTEST_FRAME);
        self.sent_to_ports += 1;
        match &mut self.ports[port] {
            Port::Own(queue) => {
                self.taps
                    .see(Point::Port(port, false), std::slice::from_ref(&frame));
                queue.send(frame)
            }
            &mut Port::Through(worker) => self.post(worker, Parcel::Port(port as u32, frame))?,
        }
        Ok(())
    }

    /// Sends a wire's frames as they are. Returns how many were dropped on the way to the port.
    #[inline]
    pub fn send_all_to_port(&mut self, port: usize, frames: &mut Vec<Frame>) -> u64 {
        let outcomes = frames.drain(..).map(|frame| self.send_to_port(port, frame));
        outcomes.filter(Result::is_err).count() as u64
    }

    #[inline]
    pub fn flush_ports(&mut self) {
        for port in &mut self.ports {
            if let Port::Own(queue) = port {
                queue.flush();
            }
        }
    }

    /// Takes a burst from each port. Returns how many frames came, and whether more may wait.
    #[inline]
    pub fn gather_ports(&mut self, switch: &Switch) -> (usize, bool) {
        let (mut total, mut has_more) = (0, false);
        for port in 0..self.ports.len() {
            if let Port::Own(queue) = &mut self.ports[port] {
                queue.receive(&mut self.scratch.arrivals);
            }
            let count = self.scratch.arrivals.len();
            if count > 0 {
                (total, has_more) = (total + count, has_more || count >= BURST / 2);
                self.taps
                    .see(Point::Port(port, true), &self.scratch.arrivals);
                self.switch_arrivals(switch, port);
            }
        }
        (total, has_more)
    }

    fn switch_arrivals(&mut self, switch: &Switch, port: usize) {
        let mut arrivals = std::mem::take(&mut self.scratch.arrivals);
        let wire = switch.wire(port);
        let whole = wire.filter(|wire| wire.has_whole_port);
        if let Some((wire, lane)) = whole.and_then(|wire| Some((wire, wire.lane_on(self.worker)?)))
        {
            self.inboxes.push_all(lane, wire.side, &mut arrivals);
            arrivals.drain(..).for_each(|frame| self.recycle(frame));
        }
        for frame in arrivals.drain(..) {
            let outcome = match self.switch_in(switch, port, frame) {
                Ok(outcome) => outcome,
                Err((frame, reason)) => self.offer_to_wire(wire, frame, reason),
            };
            if let (Err(reason), Port::Own(queue)) = (outcome, &mut self.ports[port]) {
                queue.counters.add(reason, 1);
            }
        }
        self.scratch.arrivals = arrivals;
    }

    /// A flow stays with the worker whose queue it came in on, if the wire has a lane there.
    fn offer_to_wire(
        &mut self,
        wire: Option<&WireEnd>,
        frame: Frame,
        reason: Counter,
    ) -> Result<(), Counter> {
        let Some(wire) = wire else {
            self.recycle(frame);
            return Err(reason);
        };
        match wire.lane_on(self.worker) {
            Some(lane) => self.keep(lane, wire.side, frame),
            None => self.send_to_side(wire.member.lane_for(&frame), wire.side, frame)?,
        }
        Ok(())
    }

    /// Hands back a frame that is for no tenant, with the reason.
    #[inline(always)]
    fn switch_in(
        &mut self,
        switch: &Switch,
        port: usize,
        mut frame: Frame,
    ) -> Result<Result<(), Counter>, (Frame, Counter)> {
        let Some(ethernet) = frame
            .parse()
            .and_then(|()| Ethernet::read(frame.bytes(), 0))
        else {
            return Err((frame, Counter::DropMalformed));
        };
        let message = Message::read(&frame);
        let address = message
            .map(|message| message.target)
            .or_else(|| Some(frame.ip()?.destination));
        let owner = address.and_then(|address| switch.owner(Some(port), address));
        let Some(owner) =
            owner.filter(|owner| message.is_some() || ethernet.destination == owner.mac)
        else {
            return Err((frame, Counter::DropNoTenant));
        };
        match message {
            None => return Ok(self.send_to_lane(owner.lane_for(&frame), frame)),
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
        Ok(self.send_to_lane(owner.lanes[0], frame))
    }
}
