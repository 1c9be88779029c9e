//! Chooses the bits on which a node of a tree divides its rules.

use super::rule::{PLACES, Rule, Span};

/// The rules that one visit to a leaf tries.
pub const LEAF: usize = 4;
const MAX_WIDTH: u32 = 13;

/// Some adjacent bits of one field. A node has a child for each of their values.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    field: usize,
    shift: u32,
    pub width: u32,
}

impl Cut {
    pub fn children(self) -> usize {
        1 << self.width
    }

    /// The place of its lowest bit in the program's key.
    pub fn place(self) -> u32 {
        PLACES[self.field].0 + self.shift
    }

    /// The first child that a span reaches, and how many it does. They may wrap round.
    fn reach(self, [low, high]: Span) -> (usize, usize) {
        let (low, high) = ((low >> self.shift) as usize, (high >> self.shift) as usize);
        (low % self.children(), (high - low + 1).min(self.children()))
    }

    /// The children that a rule reaches, each with a box that holds all that is left of it there.
    pub fn pieces(self, rule: &Rule) -> impl Iterator<Item = (usize, Rule)> {
        let [low, high] = rule.spans[self.field];
        let (first, count) = self.reach([low, high]);
        let steps = ((high >> self.shift) - (low >> self.shift)) as usize;
        (0..count).map(move |step| {
            let mut piece = *rule;
            if steps < self.children() {
                let start = ((low >> self.shift) + step as u32) << self.shift;
                let end = start | ((1 << self.shift) - 1);
                piece.spans[self.field] = [low.max(start), high.min(end)];
            }
            ((first + step) % self.children(), piece)
        })
    }

    /// How crowded a rule finds its child, on average, and the room that the children take.
    fn appraise(self, spans: &[Span], counts: &mut Vec<i64>) -> (f64, usize) {
        counts.clear();
        counts.resize(2 * self.children() + 1, 0);
        for &span in spans {
            let (first, count) = self.reach(span);
            counts[first] += 1;
            counts[first + count] -= 1;
        }
        for index in 1..counts.len() {
            counts[index] += counts[index - 1];
        }
        let (mut total, mut crowding) = (0, 0);
        for child in 0..self.children() {
            let count = counts[child] + counts[child + self.children()];
            total += count;
            crowding += count * count.max(LEAF as i64);
        }
        (
            crowding as f64 / total as f64,
            total as usize + self.children() / 2,
        )
    }

    /// The cut that thins `rules` most and takes no more than `room`, if any thins them at all.
    pub fn best<'r>(rules: impl Iterator<Item = &'r Rule> + Clone, room: usize) -> Option<Self> {
        let count = rules.clone().count();
        let widest = (count.ilog2() + 2).min(MAX_WIDTH);
        let (mut best, mut lowest, mut counts) = (None, count as f64, Vec::new());
        for (field, (_, bits)) in PLACES.into_iter().enumerate() {
            let spans: Vec<_> = rules.clone().map(|rule| rule.spans[field]).collect();
            let differing = spans.iter().fold(0, |all, span| {
                all | (span[0] ^ spans[0][0]) | (span[1] ^ spans[0][1])
            });
            let top = 32 - differing.leading_zeros();
            for end in 1..=top {
                // A narrower cut is more crowded, so it is tried only while that may pay.
                for width in (1..=widest.min(end).min(bits)).rev() {
                    let shift = end - width;
                    let cut = Self {
                        field,
                        shift,
                        width,
                    };
                    let (crowding, taken) = cut.appraise(&spans, &mut counts);
                    // Room has a price too, since it is paid for in cache misses.
                    let score = crowding * (1.0 + 0.03 * taken as f64 / count as f64);
                    if taken <= room && score < lowest {
                        (best, lowest) = (Some(cut), score);
                    } else if taken <= room || crowding >= lowest {
                        break;
                    }
                }
            }
        }
        best
    }
}
