//! Has Prevail prove that an entry point is memory-safe and leaks no pointer.

mod build;
mod explain;
mod graph;
mod lean;
mod live;
mod platform;
mod translate;
mod unknown;
mod waive;

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use prevail::cfg::graph::Cfg;
use prevail::crab::ebpf_domain::DomainContext;
use prevail::crab::var_registry::VariableRegistry;
use prevail::fwd_analyzer;
use prevail::ir::syntax::{Assertion, Exit, Instruction};
use prevail::spec::config::EbpfVerifierOptions;
use prevail::spec::type_descriptors::ProgramInfo;

use self::graph::{Diverged, Graph, NOTHING, Node};
use self::platform::Platform;
pub use self::platform::linux_name;
use crate::analysis::Analysis;
use crate::flatten::{FRAME, Flat};
use crate::meter::Budget;
use crate::program::MapDefinition;
use crate::refusal::Objection;

struct Prover<'b> {
    graph: Graph<'b>,
    platform: Platform,
    /// Without the maps, which are not needed until the analysis.
    info: ProgramInfo,
    options: EbpfVerifierOptions,
    /// Whether operations are translated by [`lean`].
    is_lean: bool,
}

/// Below this many operations, a lean attempt saves too little to be worth its risk of failing.
const LEAN_FROM: usize = 256;

pub fn prove(
    flat: &Flat,
    maps: &[MapDefinition],
    analysis: &Analysis,
    budget: &Budget,
) -> Result<(), Objection> {
    let lean = |budget: &Budget| attempt(flat, maps, analysis, budget, true);
    if flat.ops.len() >= LEAN_FROM && budget.try_first(lean).is_some() {
        return Ok(());
    }
    attempt(flat, maps, analysis, budget, false)
}

fn attempt(
    flat: &Flat,
    maps: &[MapDefinition],
    analysis: &Analysis,
    budget: &Budget,
    is_lean: bool,
) -> Result<(), Objection> {
    let attempt = catch_unwind(AssertUnwindSafe(|| {
        let mut options = EbpfVerifierOptions::default();
        options.runtime.max_call_stack_frames = (flat.stack_size / FRAME) as i32;
        let mut platform = Platform::default();
        let info = platform.program_info(flat.role);
        maps.iter().for_each(|map| _ = platform.add_map(map.shape));
        let graph = Graph {
            cfg: Cfg::new(),
            nodes: Vec::new(),
            nothing: NOTHING,
            budget,
            rounds: RefCell::default(),
            forgets: false,
        };
        let mut prover = Prover {
            graph,
            platform,
            info,
            options,
            is_lean,
        };
        prover.build(flat, maps, analysis)?;
        prover.analyze(flat, maps, analysis).or_else(|_| {
            for Node { op, assertions, .. } in &mut prover.graph.nodes {
                let is_shown = |assertion: &Assertion, facts| {
                    waive::is_shown(assertion, &flat.ops[*op], facts, maps)
                };
                assertions.retain(|assertion| {
                    !analysis.facts[*op]
                        .as_ref()
                        .is_some_and(|facts| is_shown(assertion, facts))
                });
            }
            prover.analyze(flat, maps, analysis)
        })
    }));
    attempt.unwrap_or_else(|payload| {
        Err(payload
            .downcast()
            .map_or_else(|_| gave_up(), |objection| *objection))
    })
}

fn gave_up() -> Objection {
    let help = "this is a fault in Prevail: build with another `-mcpu`, and report it";
    Objection {
        cause: "could not be verified".into(),
        help: help.into(),
        ..Objection::default()
    }
}

impl Prover<'_> {
    fn analyze(
        &mut self,
        flat: &Flat,
        maps: &[MapDefinition],
        analysis: &Analysis,
    ) -> Result<(), Objection> {
        let empty = self.alone(&Instruction::Exit(Exit {
            stack_frame_prefix: "".into(),
        }))?;
        let info = self.platform.program_info(flat.role);
        let context = DomainContext::new(&info, &empty, &self.options, &self.platform);
        let result = loop {
            self.graph
                .rounds
                .get_mut()
                .values_mut()
                .for_each(|count| *count = 0);
            let graph = &self.graph;
            match catch_unwind(AssertUnwindSafe(|| {
                fwd_analyzer::analyze(graph, &context, &mut VariableRegistry::new())
            })) {
                Ok(result) => break result,
                Err(payload) if payload.is::<Diverged>() => self.graph.forgets = true,
                Err(payload) => resume_unwind(payload),
            }
        };
        if !result.failed {
            return Ok(());
        }
        let error = result.find_first_error().ok_or_else(gave_up)?;
        let index = error
            .label
            .as_ref()
            .and_then(|label| self.graph.node(label))
            .ok_or_else(gave_up)?
            .op;
        let facts = analysis.facts[index].as_ref().ok_or_else(gave_up)?;
        Err(explain::explain(
            &error.message,
            index,
            &flat.ops[index],
            facts,
            maps,
        ))
    }
}
