//! Orders basic blocks so that each loop is one stretch, which starts with its head.

use std::ops::Range;

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};

use crate::isa::Op;
use crate::refusal::Objection;

const MAX_NESTING: usize = 24;

#[derive(Debug)]
pub struct Block {
    pub ops: Range<usize>,
    pub is_head: bool,
    /// The heads of the loops that end with this block, innermost first.
    pub closes: Vec<usize>,
}

#[derive(Debug)]
pub struct Order {
    pub blocks: Vec<Block>,
    /// The block that starts at each operation.
    pub block_at: Vec<usize>,
    /// The operations that the blocks so far lead to.
    entered: Vec<bool>,
}

impl Order {
    pub fn new(ops: &[Op]) -> Result<Self, Objection> {
        let mut starts = vec![0, ops.len()];
        for (index, op) in ops.iter().enumerate() {
            if matches!(op, Op::Jump(_) | Op::Branch(..) | Op::Exit) {
                starts.extend(op.successors(index).chain([index + 1]));
            }
        }
        starts.sort_unstable();
        starts.dedup();
        let all: Vec<_> = starts.windows(2).map(|pair| pair[0]..pair[1]).collect();
        let mut order = Self {
            blocks: Vec::new(),
            block_at: vec![0; ops.len()],
            entered: vec![false; ops.len()],
        };
        order.entered[0] = true;
        order.place(ops, &all, 0)?;
        for (position, block) in order.blocks.iter().enumerate() {
            order.block_at[block.ops.start] = position;
        }
        Ok(order)
    }

    fn push(&mut self, all: &[Op], ops: Range<usize>, is_head: bool) {
        all[ops.end - 1]
            .successors(ops.end - 1)
            .for_each(|next| self.entered[next] = true);
        self.blocks.push(Block {
            ops,
            is_head,
            closes: Vec::new(),
        });
    }

    /// Appends `blocks`, which are sorted. A cycle's head is where it is first entered; without
    /// its head, what is left of it is ordered in the same way.
    fn place(
        &mut self,
        ops: &[Op],
        blocks: &[Range<usize>],
        depth: usize,
    ) -> Result<(), Objection> {
        let next = |block: &Range<usize>| ops[block.end - 1].successors(block.end - 1);
        let mut graph = DiGraph::<(), ()>::new();
        let nodes: Vec<_> = blocks.iter().map(|_| graph.add_node(())).collect();
        for (&node, block) in nodes.iter().zip(blocks) {
            for target in next(block).filter_map(|start| {
                blocks
                    .binary_search_by_key(&start, |block| block.start)
                    .ok()
            }) {
                graph.add_edge(node, nodes[target], ());
            }
        }
        for mut component in kosaraju_scc(&graph).into_iter().rev() {
            component.sort_unstable();
            if let [node] = component[..]
                && !graph.contains_edge(node, node)
            {
                self.push(ops, blocks[node.index()].clone(), false);
                continue;
            }
            let is_entered = |node: &NodeIndex| self.entered[blocks[node.index()].start];
            let head = component.remove(component.iter().position(is_entered).unwrap_or(0));
            if depth == MAX_NESTING {
                let cause = format!("has loops that nest more than {MAX_NESTING} deep");
                return Err(Objection::at(
                    blocks[head.index()].start,
                    cause,
                    "flatten them",
                ));
            }
            let position = self.blocks.len();
            self.push(ops, blocks[head.index()].clone(), true);
            let body: Vec<_> = component
                .iter()
                .map(|node| blocks[node.index()].clone())
                .collect();
            self.place(ops, &body, depth + 1)?;
            self.blocks
                .last_mut()
                .into_iter()
                .for_each(|last| last.closes.push(position));
        }
        Ok(())
    }
}
