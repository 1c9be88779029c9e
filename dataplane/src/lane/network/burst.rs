//! Sends a burst as one, as far as its frames go the same way.

use weft_abi::{Address, Counters, Plain};
use weft_runtime::Frame;
use weft_runtime::wire::Mac;

use super::{Link, Network, Route, destination};
use crate::port::NetworkId;

/// Where frames go that need nothing more than their Ethernet addresses.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Outlet {
    /// A lane of this worker.
    Lane(usize),
    /// A port, on a host without tunnels.
    Link(NetworkId),
}

impl Network {
    #[inline(always)]
    fn outlet(&mut self, link: &mut Link<'_>, destination: Address) -> Option<(Outlet, Mac)> {
        match self.route_to(link.switch, destination) {
            Route::Member(member) => {
                let member = &link.switch.members[member];
                let lane = member.only_lane().filter(|_| !member.is_away())?;
                (lane.worker == link.fabric.worker)
                    .then_some((Outlet::Lane(lane.index), member.mac))
            }
            _ if !link.switch.overlay.is_empty() => None,
            Route::Group(id, mac) if id.vni == 0 => Some((Outlet::Link(id), mac)),
            Route::Hop(id, hop) if id.vni == 0 => {
                Some((Outlet::Link(id), self.resolve(link, id, hop)?))
            }
            _ => None,
        }
    }

    /// Addresses the first frames, for as long as they share an outlet. Returns it and their number.
    #[inline(always)]
    fn address(&mut self, link: &mut Link<'_>, frames: &mut [Frame]) -> Option<(Outlet, usize)> {
        let (mut last, mut count) = (destination(frames.first()?), 0);
        let (outlet, mac) = self.outlet(link, last)?;
        let mut macs = [mac, self.mac];
        for frame in frames {
            if std::mem::replace(&mut last, destination(frame)) != last {
                match self.outlet(link, last) {
                    Some((other, mac)) if other == outlet => macs[0] = mac,
                    _ => break,
                }
            }
            macs.write(frame.bytes_mut(), 0);
            count += 1;
        }
        Some((outlet, count))
    }

    /// Sends IP packets whose sources have been checked. Most bursts go all one way, and move as one.
    #[inline(always)]
    pub fn send_all(
        &mut self,
        link: &mut Link<'_>,
        frames: &mut Vec<Frame>,
        counters: &mut Counters,
    ) {
        match self.address(link, frames) {
            Some((Outlet::Lane(lane), count)) => link.fabric.keep_first(lane, frames, count),
            Some((Outlet::Link(id), count)) => {
                link.fabric.send_first_to_link(id, frames, count, counters)
            }
            None => {}
        }
        if !frames.is_empty() {
            self.send_each(link, frames, counters);
        }
    }

    #[inline(never)]
    fn send_each(&mut self, link: &mut Link<'_>, frames: &mut Vec<Frame>, counters: &mut Counters) {
        for frame in frames.drain(..) {
            self.send(link, frame, counters);
        }
    }
}
