//! A translation that tells Prevail less, so that large programs fit in its memory.
//!
//! Prevail keeps two whole states for every instruction, and most of a state is relations among
//! numbers that no pointer ever meets. So here it learns a number's bounds only where they are
//! needed, and of a number on the stack only that it is one. It still makes all of its checks.

use prevail::ir::syntax::{Instruction, Mem, Un, UnOp};
use weft_abi::helper::Argument;

use super::platform::Platform;
use super::translate::{self, bounds, deref, operand, reg};
use super::unknown::{SCRATCH, some_number};
use crate::analysis::{Facts, Kind, Range, Regions};
use crate::isa::{Alu, Op, Operand};

/// The instructions of an operation that is no jump, as for [`translate::instructions`].
pub fn instructions(
    op: &Op,
    facts: &Facts,
    depth: usize,
    platform: &mut Platform,
) -> Vec<Instruction> {
    let is_number = |index: usize| facts.operands[index].kind == Kind::Number;
    let needed = match *op {
        Op::Store { to, .. } if is_blurred(op, facts) => {
            let store = Instruction::Mem(Mem {
                access: deref(to),
                value: operand(Operand::Register(SCRATCH)),
                is_load: false,
                is_signed: false,
            });
            return [some_number(SCRATCH, Range::ANY, platform), vec![store]].concat();
        }
        Op::Alu {
            alu: Alu::Add | Alu::Sub | Alu::Or,
            target,
            source: Operand::Register(source),
            ..
        } if is_number(0) != is_number(1) => match is_number(0) {
            true => bounds(target, facts.operands[0]),
            false => bounds(source, facts.operands[1]),
        },
        Op::Call(helper) => (1..)
            .zip(helper.arguments)
            .filter(|(_, (argument, _))| matches!(argument, Argument::Input | Argument::Output))
            .flat_map(|(register, _)| bounds(register + 1, facts.operands[register]))
            .collect(),
        _ => Vec::new(),
    };
    [needed, translate::bare(op, facts, depth, platform)].concat()
}

fn is_blurred(op: &Op, facts: &Facts) -> bool {
    matches!(op, Op::Store { .. })
        && facts.operands[0].regions() == Regions::STACK
        && facts.operands[1].kind == Kind::Number
}

/// An instruction whose checks must hold as well: what a blurred store replaces has to be a number,
/// and Prevail negates nothing else.
pub fn also_checked(op: &Op, facts: &Facts) -> Option<Instruction> {
    match *op {
        Op::Store {
            source: Operand::Register(source),
            ..
        } if is_blurred(op, facts) => Some(Instruction::Un(Un {
            op: UnOp::NEG,
            dst: reg(source),
            is64: true,
        })),
        _ => None,
    }
}
