//! Where an operator can watch a lane.

use weft_runtime::Frame;

use crate::chain::Place;

/// Where on a lane frames are seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Point {
    /// Before any chain.
    Received,
    /// After every chain.
    Sent,
    /// On the way from a node of a chain to another, or to an exit.
    Edge(Place, u8, weft_runtime::chain::Next),
}

/// What a lane spends cycles on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    Handler(usize, weft_abi::handler::Event),
    Chain(Place),
}

#[derive(Default)]
pub struct Taps {}

impl Taps {
    /// True if the chain must run one node at a time.
    #[inline(always)]
    pub fn watches_edges(&self, _: Place) -> bool {
        false
    }

    #[inline(always)]
    pub fn see(&mut self, _: Point, _: &[Frame]) {}

    /// Returns what [`Taps::end`] needs.
    #[inline(always)]
    pub fn begin(&mut self) -> Option<u64> {
        None
    }

    #[inline(always)]
    pub fn end(&mut self, _: Option<u64>, _: Task) {}
}
