//! How far a packet pointer is known to be from the packet's two edges.

use super::range::Range;

const UNKNOWN: i64 = i32::MIN as i64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Margins {
    /// At least this many bytes of the packet lie before the pointer, and this many from it on.
    pub before: i64,
    pub after: i64,
    /// The pointer is the value with this copy number, unless it is zero, plus this many bytes.
    pub anchor: (u64, i64),
}

impl Margins {
    pub const UNKNOWN: Self = Self {
        before: UNKNOWN,
        after: UNKNOWN,
        anchor: (0, 0),
    };
    pub const AT_START: Self = Self {
        before: 0,
        after: 0,
        anchor: (0, 0),
    };

    /// Those of a pointer that was `anchor`, and has moved by `step`.
    pub fn moved(self, anchor: (u64, i64), step: Range) -> Self {
        let shift = |margin: i64, by: i64| match margin {
            UNKNOWN => UNKNOWN,
            _ => margin.saturating_add(by).clamp(UNKNOWN, -UNKNOWN),
        };
        let distance = step
            .constant()
            .and_then(|step| anchor.1.checked_add(step))
            .filter(|_| anchor.0 != 0);
        Self {
            before: shift(self.before, step.low),
            after: shift(self.after, step.high.saturating_neg()),
            anchor: distance.map_or((0, 0), |distance| (anchor.0, distance)),
        }
    }

    pub fn join(self, other: Self) -> Self {
        Self {
            before: self.before.min(other.before),
            after: self.after.min(other.after),
            anchor: if self.anchor == other.anchor {
                self.anchor
            } else {
                (0, 0)
            },
        }
    }

    /// True if `length` bytes at `offset` from the pointer are all in the packet.
    pub fn cover(self, offset: i64, length: i64) -> bool {
        self.before + offset >= 0 && offset + length <= self.after
    }
}
