//! What is known at one point of a program: registers, the packet's edges and the stack.

use super::margin::Margins;
use super::range::Range;
use super::value::{Regions, Value};
use crate::isa::{Operand, Register};

/// The context's packet pointers are kept as three more registers.
pub const DATA: Register = 11;
pub const DATA_END: Register = 12;
pub const DATA_META: Register = 13;

/// The most stack slots that are followed.
const SLOTS: usize = 96;

/// `size` bytes of the stack, which were stored together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Slot {
    offset: i64,
    size: u32,
    value: Value,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct State {
    pub registers: [Value; 14],
    /// Registers 6 to 9 of each caller.
    pub saved: Vec<Value>,
    slots: Vec<Slot>,
}

impl State {
    pub fn new() -> Self {
        Self {
            registers: [Value::ANY; _],
            saved: Vec::new(),
            slots: Vec::new(),
        }
    }

    pub fn operand(&self, operand: Operand) -> Value {
        match operand {
            Operand::Register(register) => self.registers[register],
            Operand::Immediate(value) => Value::number(Range::exactly(value as i64)),
        }
    }

    fn values(&mut self) -> impl Iterator<Item = &mut Value> {
        let slots = self.slots.iter_mut().map(|slot| &mut slot.value);
        self.registers
            .iter_mut()
            .chain(&mut self.saved)
            .chain(slots)
    }

    /// Replaces what is known of a register, and of every copy of it, with something narrower.
    pub fn learn(&mut self, register: Register, value: Value) {
        if self.registers[register] != value && value.copy != 0 {
            self.values()
                .filter(|other| other.copy == value.copy)
                .for_each(|other| *other = value);
        }
        self.registers[register] = value;
    }

    /// Notes that the packet goes on for `gap` bytes from the pointer in `register`.
    pub fn learn_margin(&mut self, register: Register, gap: i64) {
        let pointer = self.registers[register];
        let (anchor, distance) = pointer.anchor();
        let raise =
            |value: &mut Value, after: i64| value.margins.after = value.margins.after.max(after);
        raise(&mut self.registers[register], gap);
        for value in self.values().filter(|value| value.is_short_pointer()) {
            if anchor != 0 && value.anchor().0 == anchor {
                raise(value, gap + distance - value.anchor().1);
            } else if pointer.copy != 0 && value.copy == pointer.copy {
                raise(value, gap);
            }
        }
        // Whatever lies before this pointer is in the packet too.
        raise(&mut self.registers[DATA], pointer.margins.before + gap);
    }

    /// The packet's edges may be anywhere in `offsets` now.
    pub fn move_packet(&mut self, offsets: Range) {
        self.values()
            .for_each(|value| value.margins = Margins::UNKNOWN);
        self.registers[DATA..].fill(Value::pointer(Regions::DATA, offsets));
        self.registers[DATA].margins = Margins::AT_START;
    }

    /// Merges `other` in, value by value.
    pub fn merge(&mut self, other: &Self, merge: impl Fn(Value, Value) -> Value) {
        let mine = self.registers.iter_mut().chain(&mut self.saved);
        mine.zip(other.registers.iter().chain(&other.saved))
            .for_each(|(mine, &other)| *mine = merge(*mine, other));
        self.slots.retain_mut(|slot| {
            let same = other
                .slots
                .iter()
                .find(|other| (other.offset, other.size) == (slot.offset, slot.size));
            same.map(|other| slot.value = merge(slot.value, other.value))
                .is_some()
        });
    }

    /// The same, without margins or the numbers that mark copies.
    pub fn unmarked(&self) -> Self {
        let mut state = self.clone();
        state
            .values()
            .for_each(|value| (value.copy, value.margins) = (0, Margins::UNKNOWN));
        state
    }

    /// The value of the slot that holds exactly these bytes, or starts with them and fits them.
    pub fn slot(&mut self, offset: i64, size: u32) -> Option<&mut Value> {
        let fits = |value: Value| value.numbers().within(Range::of_bits(8 * size, false));
        let slot = self.slots.iter_mut().find(|slot| slot.offset == offset)?;
        (slot.size == size || (slot.size > size && fits(slot.value))).then_some(&mut slot.value)
    }

    /// Notes a store of `value`, whose upper bytes past `size` are zero, to the stack.
    pub fn store(&mut self, offset: i64, size: u32, value: Value) {
        self.forget(offset, offset + i64::from(size));
        if self.slots.len() < SLOTS {
            self.slots.push(Slot {
                offset,
                size,
                value,
            });
        }
    }

    /// Forgets whatever `length` bytes at `pointer` plus `offset` may overwrite.
    pub fn clobber(&mut self, pointer: Value, offset: i64, length: i64) {
        match pointer.regions() {
            Regions::ALL => self.slots.clear(),
            regions if regions.stack => self.forget(
                pointer.range.low + offset,
                pointer.range.high + offset + length,
            ),
            _ => {}
        }
    }

    pub fn forget(&mut self, start: i64, end: i64) {
        self.slots
            .retain(|slot| slot.offset + i64::from(slot.size) <= start || slot.offset >= end);
    }
}
