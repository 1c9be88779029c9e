//! A function, or a chain, with maps of its own, outside any backend: for replay, tests and
//! benchmarks.
#![allow(unsafe_code)]

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::MmapMut;
use weft_abi::Counters;
use weft_abi::function::Verdict;
use weft_abi::handler::MAX_DATA;
use weft_admission::{Program, Summary};
use weft_runtime::chain::{Hops, Turn};
use weft_runtime::map::Map;
use weft_runtime::{Lane, Outbox, Shared, Slot, Trace};

use crate::{Extension, Image, Node, Options, Rack, interpret};

enum Engine {
    Compiled(Arc<Image>),
    Interpreted(Program, Vec<&'static Extension>),
}

pub struct Instance {
    engine: Engine,
    lane: Box<Lane<'static>>,
    /// One of each for every node. The slots point into `_memory`.
    summaries: Vec<Summary>,
    slots: Vec<Slot<'static>>,
    outbox: Box<Outbox>,
    most_spent: u64,
    _memory: Vec<MmapMut>,
}

/// What a function made of one packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub verdict: Verdict,
    pub packet: Vec<u8>,
    /// The device that [`Verdict::Redirect`] names.
    pub device: u32,
}

impl Instance {
    /// `fuel` is what one run of a confined program may spend.
    pub fn compiled(image: Arc<Image>, fuel: u64) -> io::Result<Self> {
        let summaries = vec![image.summary().clone()];
        Self::new(Engine::Compiled(image), summaries, fuel)
    }

    /// Compiles functions as one. [`weft_runtime::chain::straight`] makes the usual edges.
    pub fn chain(nodes: &[(&Program, Hops)], options: Options, fuel: u64) -> io::Result<Self> {
        let summaries: Vec<_> = nodes.iter().map(|node| node.0.summary().clone()).collect();
        let nodes: Vec<_> = nodes
            .iter()
            .map(|&(program, hops)| Node {
                program: Some(program),
                hops,
            })
            .collect();
        let code = crate::compile_chain(&nodes, 0, options).map_err(io::Error::other)?;
        // SAFETY: the code was just made, and only this instance runs it, with a slot a node.
        let image = unsafe { Image::load(&code, summaries[0].clone(), &[]) };
        let engine = Engine::Compiled(image.map_err(io::Error::other)?.into());
        Self::new(engine, summaries, fuel)
    }

    pub fn interpreted(
        program: Program,
        extensions: &[&'static Extension],
        fuel: u64,
    ) -> io::Result<Self> {
        let summaries = vec![program.summary().clone()];
        Self::new(
            Engine::Interpreted(program, extensions.to_vec()),
            summaries,
            fuel,
        )
    }

    fn new(engine: Engine, summaries: Vec<Summary>, fuel: u64) -> io::Result<Self> {
        if !summaries.iter().all(|summary| summary.is_function) {
            return Err(io::Error::other(
                "the object holds a protocol, not an XDP program",
            ));
        }
        let mut slots: Vec<_> = summaries.iter().map(|_| Slot::default()).collect();
        let (nodes, mut memory) = (slots.iter_mut().zip(&summaries), Vec::new());
        for (place, map) in
            nodes.flat_map(|(slot, summary)| slot.maps.iter_mut().zip(&summary.maps))
        {
            let mut pages = MmapMut::map_anon(map.shape.bytes() as usize)?;
            // SAFETY: the pages are kept, and not otherwise touched, for as long as the slot.
            *place = unsafe { Shared::from_raw(NonNull::from(&mut pages[..]).cast(), pages.len()) };
            Map::new(map.shape, *place)
                .iter()
                .for_each(|new| new.initialise(&map.initial, fastrand::u64(..)));
            memory.push(pages);
        }
        let lane = Box::new(Lane::new(0, MAX_DATA as u32, fuel, &[]));
        Ok(Self {
            engine,
            lane,
            summaries,
            slots,
            outbox: Box::default(),
            most_spent: 0,
            _memory: memory,
        })
    }

    pub fn summary(&self) -> &Summary {
        &self.summaries[0]
    }

    pub fn map(&self, name: &str) -> Option<Map<'_>> {
        self.node_map(0, name)
    }

    pub fn node_map(&self, node: usize, name: &str) -> Option<Map<'_>> {
        let mut maps = self
            .summaries
            .get(node)?
            .maps
            .iter()
            .zip(self.slots[node].maps);
        maps.find(|(map, _)| map.name == name)
            .and_then(|(map, memory)| Map::new(map.shape, memory))
    }

    /// Sets what the time helpers return.
    pub fn set_clock(&mut self, nanoseconds: u64) {
        self.lane.now = nanoseconds;
    }

    /// Sets the `ingress_ifindex` that functions see.
    pub fn set_side(&mut self, side: u32) {
        self.lane.side = side;
    }

    /// Faults are counted here.
    pub fn counters(&self) -> &Counters {
        &self.lane.counters
    }

    /// The lines that the program has printed since the last call.
    pub fn take_trace(&mut self) -> Trace {
        std::mem::take(&mut self.lane.trace)
    }

    /// The cost of the dearest interpreted run so far.
    pub fn most_spent(&self) -> u64 {
        self.most_spent
    }

    /// Runs up to 64 frames, and returns the last one's verdict and device.
    pub fn run_burst(&mut self, rack: &mut Rack) -> (Verdict, u32) {
        let (lane, slots, outbox) = (&mut *self.lane, &mut self.slots[..], &mut *self.outbox);
        let mut places = [0; 64];
        let mut turn = Turn::new(rack.frames_mut(), &mut places, 0, None);
        match &self.engine {
            // SAFETY: the image is alive, and the slots were made from its programs' summaries.
            Engine::Compiled(image) => unsafe {
                image.entry_points().filter(lane, slots, outbox, &mut turn)
            },
            Engine::Interpreted(program, extensions) => {
                turn.take((lane, &mut slots[0], outbox), |run| {
                    let verdict = interpret::run(program, extensions, run);
                    self.most_spent = self.most_spent.max(run.lane.fuel.abs_diff(run.fuel));
                    verdict
                });
            }
        }
        slots.iter_mut().for_each(Slot::publish);
        let verdict = Verdict::from_number(turn.verdict);
        (verdict.unwrap_or(Verdict::Aborted), turn.device)
    }

    /// Nothing if the packet is longer than [`MAX_DATA`].
    pub fn run(&mut self, packet: &[u8]) -> Option<Outcome> {
        (packet.len() <= MAX_DATA).then_some(())?;
        // No program should ever see this filling.
        let mut rack = Rack::new(1, true, 0xa5);
        rack.put(0, packet);
        let (verdict, device) = self.run_burst(&mut rack);
        Some(Outcome {
            verdict,
            packet: rack.frames()[0].bytes().to_vec(),
            device,
        })
    }
}
