//! The graph that Prevail analyses, and the hook through which it is stopped.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::panic::resume_unwind;

use prevail::cfg::graph::Cfg;
use prevail::cfg::label::Label;
use prevail::fwd_analyzer;
use prevail::ir::syntax::{Assertion, Instruction, Undefined};

use crate::meter::Budget;

pub const NOTHING: Instruction = Instruction::Undefined(Undefined { opcode: 0 });

pub struct Node {
    pub op: usize,
    pub instruction: Instruction,
    pub assertions: Vec<Assertion>,
    /// It only forgets something, and is left out unless [`Graph::forgets`].
    pub is_forgetful: bool,
}

/// Prevail's widening is not sure to end. This many rounds of one loop show that it will not.
const MAX_ROUNDS: u32 = 32;

pub struct Diverged;

/// A node's label is its index.
pub struct Graph<'b> {
    pub cfg: Cfg,
    pub nodes: Vec<Node>,
    pub nothing: Instruction,
    pub budget: &'b Budget,
    /// The rounds of each loop since it was last entered, by its head's node.
    pub rounds: RefCell<BTreeMap<i32, u32>>,
    /// Loops start by forgetting how their registers relate, which is what lets them diverge.
    pub forgets: bool,
}

impl Graph<'_> {
    pub fn node(&self, label: &Label) -> Option<&Node> {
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
        let mut rounds = self.rounds.borrow_mut();
        if let Some(count) = rounds.get_mut(&label.from) {
            *count += 1;
            if *count > MAX_ROUNDS && !self.forgets {
                resume_unwind(Box::new(Diverged));
            }
            rounds
                .range_mut(label.from + 1..)
                .for_each(|(_, inner)| *inner = 0);
        }
        let node = self
            .node(label)
            .filter(|node| self.forgets || !node.is_forgetful);
        node.map_or(&self.nothing, |node| &node.instruction)
    }

    fn assertions_at(&self, label: &Label) -> &[Assertion] {
        self.node(label)
            .filter(|node| !node.is_forgetful)
            .map_or(&[], |node| &node.assertions)
    }
}
