//! The clauses that several rule formats have in common.

use std::hash::{Hash, Hasher};

use siphasher::sip::SipHasher13;

use crate::Table;
use crate::layout::sizes::FLOWS;
use crate::layout::{INSIDE, OUTSIDE, Timeouts};
use crate::text::{Line, Parsed, choose, once};
use crate::values::{self, SECOND};

pub const BOTH_SIDES: u32 = OUTSIDE | INSIDE;

/// The same in every build and on every host.
pub fn digest(bytes: &[u8]) -> u64 {
    let mut hasher = SipHasher13::new();
    hasher.write(bytes);
    hasher.finish()
}

/// A number that changes with the contents of `tables`.
pub fn generation(tables: &[Table]) -> u32 {
    let mut hasher = SipHasher13::new();
    for table in tables {
        table.entries.hash(&mut hasher);
    }
    hasher.finish() as u32
}

/// What follows `direction`: the sides whose packets are meant.
pub fn sides(line: &mut Line<'_>) -> Parsed<u32> {
    let choices = [("in", OUTSIDE), ("out", INSIDE), ("both", BOTH_SIDES)];
    choose("direction", line.word("`in`, `out` or `both`")?, &choices)
}

/// What follows `hop`.
pub fn hop(line: &mut Line<'_>) -> Parsed<u16> {
    let word = line.word("the number of a next hop")?;
    values::number(word, "a next hop", 2..=31).map(|hop| hop as u16)
}

/// What follows `flows`: the smallest size class that holds so many.
pub fn flows(line: &mut Line<'_>) -> Parsed<usize> {
    let wanted = values::count(line, "flows")?;
    let class = FLOWS.into_iter().find(|&class| class as f64 >= wanted);
    class.ok_or_else(|| format!("that is too many flows: ask for at most {}", FLOWS[1]))
}

/// The `flows` and `timeout` lines of a function that tracks connections.
#[derive(Default, PartialEq)]
pub struct Tracking {
    flows: Option<usize>,
    timeouts: [Option<u64>; 4],
}

impl Tracking {
    pub fn read_flows(&mut self, line: &mut Line<'_>) -> Parsed<()> {
        once(&mut self.flows, "flows", flows(line)?)
    }

    pub fn read_timeout(&mut self, line: &mut Line<'_>) -> Parsed<()> {
        let kinds = [("tcp", 0), ("tcp-transitory", 1), ("udp", 2), ("icmp", 3)];
        let kind = choose("timeout", line.word("a protocol and a time")?, &kinds)?;
        let name = format!("timeout {}", kinds[kind].0);
        once(&mut self.timeouts[kind], &name, values::duration(line)?)
    }

    pub fn flows(&self) -> usize {
        self.flows.unwrap_or(FLOWS[0])
    }

    /// The defaults are those of RFC 5382, 4787 and 5508.
    pub fn timeouts(&self) -> Timeouts {
        let or_minutes =
            |kind: usize, minutes: u64| self.timeouts[kind].unwrap_or(minutes * 60 * SECOND);
        Timeouts {
            tcp: or_minutes(0, 124),
            tcp_transitory: or_minutes(1, 4),
            udp: or_minutes(2, 5),
            other: or_minutes(3, 1),
        }
    }
}
