//! Finds what an instruction names: a map, a variable, a helper or a function.

use weft_abi::helper::{Callers, HELPERS, Helper};

use super::callbacks::callback_number;
use super::{Flattener, after, assign};
use crate::Refusal;
use crate::isa::{Op, Operand, Register};
use crate::object::decode::{self, Instruction};
use crate::object::{Place, Symbol};
use crate::program::Role;

impl Flattener<'_> {
    pub fn symbol(&self, place: Place) -> Option<&Symbol> {
        self.object.sections[place.section].symbols.get(&place.slot)
    }

    fn undefined(&self, place: Place, name: &str) -> Refusal {
        let cause = format!("the program uses `{name}`, which the object does not define");
        self.refuse(
            place,
            cause,
            "define it; there are no kernel functions, kernel variables or C library here",
        )
    }

    pub fn constant(&self, place: Place, target: Register, value: u64) -> Result<Op, Refusal> {
        if let Some(callback) = self.callback(place, Instruction::Constant(target, value)) {
            return Ok(assign(target, callback_number(callback)));
        }
        Ok(match self.symbol(place) {
            Some(&Symbol::Map(map)) => Op::Map { target, map },
            Some(Symbol::Declared) => {
                let map = self.object.declared.get(&value).copied();
                Op::Map {
                    target,
                    map: map.ok_or_else(|| Refusal::malformed("a relocation names no map"))?,
                }
            }
            Some(&Symbol::Data { map, offset }) => {
                let offset = offset.wrapping_add(value);
                if offset > self.object.maps[map].shape.value_size.into() {
                    return Err(Refusal::malformed(
                        "a relocation points outside its section",
                    ));
                }
                Op::Data {
                    target,
                    map,
                    offset: offset as u32,
                }
            }
            Some(Symbol::Undefined(name)) => return Err(self.undefined(place, name)),
            Some(Symbol::Code { .. }) | None => assign(target, Operand::Immediate(value)),
        })
    }

    pub fn helper(&self, place: Place, number: u32) -> Result<&'static Helper, Refusal> {
        let mut known = HELPERS.iter().chain(self.policy.helpers.iter().copied());
        let Some(helper) = known.find(|helper| helper.number == number) else {
            let cause = format!(
                "the program calls {}, which Weft does not provide",
                crate::prove::linux_name(number)
            );
            return Err(self.refuse(place, cause, "docs/handlers.md lists the helpers"));
        };
        match (helper.callers, self.flat.role) {
            (Callers::Protocols, Role::Function) | (Callers::Functions, Role::Handler(_)) => {
                let cause = format!(
                    "the program calls `{}`, which is not for this type of program",
                    helper.name
                );
                Err(self.refuse(
                    place,
                    cause,
                    "`weft_*` helpers are for protocols, and XDP's for functions",
                ))
            }
            _ if Op::Call(helper).is_tail_call() && self.callers.len() > 1 => Err(self.refuse(
                place,
                "the program calls `bpf_tail_call` from a function that is not inlined".into(),
                "mark that function `__always_inline`",
            )),
            _ => Ok(helper),
        }
    }

    pub fn callee(&self, place: Place, distance: i64) -> Result<Place, Refusal> {
        match self.symbol(place) {
            None => Ok(after(place, distance)),
            Some(&Symbol::Code { section, offset }) => Ok(after(
                Place {
                    section,
                    slot: offset as usize / decode::SIZE,
                },
                distance,
            )),
            Some(Symbol::Undefined(name)) => Err(self.undefined(place, name)),
            Some(_) => Err(Refusal::malformed("a call names data")),
        }
    }
}
