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
    /// A port's number, and whether the frames come in.
    Port(usize, bool),
    /// On the way from a node of a chain to another, or to an exit.
    Edge(Place, u8, weft_runtime::chain::Next),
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
}
