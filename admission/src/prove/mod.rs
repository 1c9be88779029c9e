//! Has Prevail prove that an entry point is memory-safe and leaks no pointer.
//!
//! The graph is built here, since Prevail's own builder takes quadratic time and cannot be
//! interrupted.

mod explain;
mod platform;
mod translate;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use prevail::cfg::graph::Cfg;
use prevail::cfg::label::Label;
use prevail::crab::ebpf_domain::DomainContext;
use prevail::crab::var_registry::VariableRegistry;
use prevail::fwd_analyzer;
use prevail::ir::program::Program;
use prevail::ir::syntax::{Assertion, Comparable, Exit, Instruction, Undefined, Value};
use prevail::spec::config::EbpfVerifierOptions;
use prevail::spec::type_descriptors::ProgramInfo;

use self::platform::Platform;
pub use self::platform::linux_name;
use crate::analysis::Analysis;
use crate::flatten::{FRAME, Flat};
use crate::isa::Op;
use crate::meter::Budget;
use crate::program::MapDefinition;
use crate::refusal::Objection;

const NOTHING: Instruction = Instruction::Undefined(Undefined { opcode: 0 });

struct Node {
    op: usize,
    instruction: Instruction,
    assertions: Vec<Assertion>,
}

/// A node's label is its index.
struct Graph<'b> {
    cfg: Cfg,
    nodes: Vec<Node>,
    nothing: Instruction,
    budget: &'b Budget,
}

impl Graph<'_> {
    fn node(&self, label: &Label) -> Option<&Node> {
        self.nodes.get(usize::try_from(label.from).ok()?)
    }
}

impl fwd_analyzer::Program for Graph<'_> {
    fn cfg(&self) -> &Cfg {
        &self.cfg
    }

    /// Prevail asks at every step, which makes this the place to stop it.
    fn instruction_at(&self, label: &Label) -> &Instruction {
        if let Err(objection) = self.budget.check() {
            resume_unwind(Box::new(objection));
        }
        self.node(label)
            .map_or(&self.nothing, |node| &node.instruction)
    }

    fn assertions_at(&self, label: &Label) -> &[Assertion] {
        self.node(label).map_or(&[], |node| &node.assertions)
    }
}

struct Prover<'b> {
    graph: Graph<'b>,
    platform: Platform,
    /// Without the maps, which are not needed until the analysis.
    info: ProgramInfo,
    options: EbpfVerifierOptions,
}

pub fn prove(
    flat: &Flat,
    maps: &[MapDefinition],
    analysis: &Analysis,
    budget: &Budget,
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
        };
        let mut prover = Prover {
            graph,
            platform,
            info,
            options,
        };
        prover.build(flat, analysis)?;
        prover.analyze(flat, maps, analysis)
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
    /// A program of one instruction. Prevail gives out assertions only for whole programs.
    fn alone(&mut self, instruction: &Instruction) -> Result<Program, Objection> {
        let exit = Instruction::Exit(Exit {
            stack_frame_prefix: "".into(),
        });
        let sequence = vec![
            (Label::new(0), instruction.clone(), None),
            (Label::new(1), exit, None),
        ];
        Program::from_sequence(&sequence, &mut self.info, &self.platform, &self.options)
            .map_err(|_| gave_up())
    }

    fn assertions(&mut self, instruction: &Instruction) -> Result<Vec<Assertion>, Objection> {
        let is_unchecked = match instruction {
            Instruction::Undefined(_) | Instruction::CallLocal(_) => true,
            Instruction::Exit(exit) => !exit.stack_frame_prefix.is_empty(),
            Instruction::Assume(assume) => assume.is_implicit,
            _ => false,
        };
        if is_unchecked {
            return Ok(Vec::new());
        }
        let mut assertions = self
            .alone(instruction)?
            .assertions_at(&Label::new(0))
            .to_vec();
        // Prevail lets the right side be a number whatever the left is, and then takes pointers to
        // be below 2^31. Asking the other way round as well makes it both numbers or neither.
        if let Instruction::Assume(assume) = instruction
            && let Value::Reg(right) = assume.cond.right
        {
            assertions.push(Assertion::Comparable(Comparable {
                r1: right,
                r2: assume.cond.left,
                or_r2_is_number: false,
            }));
        }
        Ok(assertions)
    }

    fn add(
        &mut self,
        op: usize,
        instruction: Instruction,
        after: Option<&Label>,
    ) -> Result<Label, Objection> {
        let (label, assertions) = (
            Label::new(self.graph.nodes.len() as i32),
            self.assertions(&instruction)?,
        );
        self.graph.nodes.push(Node {
            op,
            instruction,
            assertions,
        });
        self.graph.cfg.insert(label.clone());
        after
            .into_iter()
            .for_each(|after| self.graph.cfg.add_child(after, &label));
        Ok(label)
    }

    fn build(&mut self, flat: &Flat, analysis: &Analysis) -> Result<(), Objection> {
        let mut firsts = vec![None; flat.ops.len()];
        let mut edges = vec![(Label::entry(), 0)];
        let mut depth = 0;
        for (index, (op, facts)) in flat.ops.iter().zip(&analysis.facts).enumerate() {
            let frames = depth;
            depth = depth + usize::from(*op == Op::Enter) - usize::from(*op == Op::Leave);
            let Some(facts) = facts else { continue };
            self.graph.budget.check()?;
            let known = facts
                .registers
                .iter()
                .enumerate()
                .flat_map(|(register, &value)| translate::bounds(register, value));
            let mut list = known.chain(translate::instructions(
                op,
                facts,
                frames,
                &mut self.platform,
            ));
            let mut last = self.add(index, list.next().unwrap_or(NOTHING), None)?;
            firsts[index] = Some(last.clone());
            for instruction in list {
                last = self.add(index, instruction, Some(&last))?;
            }
            match *op {
                Op::Exit => self.graph.cfg.add_child(&last, &Label::exit()),
                Op::Branch(condition, target) => {
                    let ways = [
                        (condition.test.negated(), index + 1),
                        (condition.test, target),
                    ];
                    for ((test, next), _) in
                        ways.into_iter().zip(facts.ways).filter(|(_, open)| *open)
                    {
                        let assumption = translate::assumption(condition, test, facts);
                        edges.push((self.add(index, assumption, Some(&last))?, next));
                    }
                }
                _ => edges.extend(op.successors(index).map(|next| (last.clone(), next))),
            }
        }
        for (from, next) in edges {
            firsts[next]
                .iter()
                .for_each(|to| self.graph.cfg.add_child(&from, to));
        }
        Ok(())
    }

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
        let result = fwd_analyzer::analyze(&self.graph, &context, &mut VariableRegistry::new());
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
