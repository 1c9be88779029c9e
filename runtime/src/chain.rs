//! The edges of a chain. Its nodes are numbered so that every edge leads to a higher one.

use weft_abi::function::Verdict;

use crate::Packet;

/// The most nodes in a chain.
pub const MAX_NODES: usize = 32;
/// A node's next hops are numbered below this.
pub const MAX_HOPS: usize = 32;

/// Where a packet goes next: a node's number, or one of the exits below.
pub type Next = u8;
/// On its way, past the chain.
pub const OUT: Next = 0xff;
/// Back where it came from.
pub const BOUNCE: Next = 0xfe;
pub const DROP: Next = 0xfd;
/// The function picked a hop that the chain does not have.
pub const NO_ROUTE: Next = 0xfc;
/// The function was stopped, which has been counted.
pub const FAULT: Next = 0xfb;

/// One node's edges: for `XDP_PASS`, for `XDP_TX`, and then for each number of `bpf_redirect`.
pub type Hops = [Next; MAX_HOPS];

/// The edges of a node that only passes packets on to `next`.
pub const fn straight(next: Next) -> Hops {
    let mut hops = [NO_ROUTE; _];
    (hops[0], hops[1]) = (next, BOUNCE);
    hops
}

impl Packet<'_> {
    /// Where the packet goes from a function with these edges. Without edges, where it goes from
    /// a joint image, which has followed them itself.
    #[inline(always)]
    pub fn next(&self, hops: Option<&Hops>) -> Next {
        match (self.verdict(), hops) {
            (Verdict::Pass, _) => hops.map_or(OUT, |hops| hops[0]),
            (Verdict::Transmit, _) => BOUNCE,
            (Verdict::Redirect, None) => self.device as Next,
            (Verdict::Redirect, Some(hops)) => match self.device as usize {
                hop @ 1..MAX_HOPS => hops[hop],
                _ => NO_ROUTE,
            },
            _ if self.has_faulted => FAULT,
            _ => DROP,
        }
    }
}
