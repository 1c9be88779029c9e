//! Calls that wait for their responses. A client repeats its request until it has one.

use std::net::SocketAddr;
use std::time::Duration;

use weft_abi::Address;

use super::wire::{Message, Route, Wire};
use super::{Call, Error, layout};
use crate::host::Host;

const CHANNELS: usize = 1024;
const FIRST_DELAY: Duration = Duration::from_millis(1);
const LONGEST_DELAY: Duration = Duration::from_millis(256);
/// How long a server may be silent.
pub const PATIENCE: Duration = Duration::from_secs(10);

pub struct Pending {
    route: Route,
    request: Message,
    pub is_fetching: bool,
    pub heard_at: Duration,
    repeat_at: Duration,
    delay: Duration,
}

pub struct Client {
    /// Random, so that a client that starts again is not taken for its old self.
    first_channel: u32,
    /// Each with the number of its latest call.
    channels: Vec<(u32, Option<Pending>)>,
    idle: Vec<usize>,
    /// No call has to be repeated before this.
    pub next_due: Option<Duration>,
}

impl Client {
    pub fn new(first_channel: u32) -> Self {
        Self {
            first_channel,
            channels: Vec::new(),
            idle: Vec::new(),
            next_due: None,
        }
    }

    /// The route that the next call will have.
    pub fn next_route(&mut self, local: Address, remote: SocketAddr) -> Result<Route, Error> {
        if self.idle.is_empty() && self.channels.len() < CHANNELS {
            self.idle.push(self.channels.len());
            self.channels.push((0, None));
        }
        let index = *self.idle.last().ok_or(Error::Busy)?;
        Ok(Route {
            local,
            remote,
            channel: self.first_channel.wrapping_add(index as u32),
            sequence: self.channels[index].0.wrapping_add(1),
        })
    }

    fn index(&self, route: &Route) -> usize {
        route.channel.wrapping_sub(self.first_channel) as usize
    }

    pub fn start(&mut self, route: Route, request: Message, now: Duration) {
        let (index, repeat_at) = (self.index(&route), now + FIRST_DELAY);
        let pending = Pending {
            route,
            request,
            is_fetching: false,
            heard_at: now,
            repeat_at,
            delay: FIRST_DELAY,
        };
        self.idle.pop();
        self.channels[index] = (route.sequence, Some(pending));
        self.next_due = Some(self.next_due.map_or(repeat_at, |due| due.min(repeat_at)));
    }

    pub fn pending(&mut self, route: &Route) -> Option<&mut Pending> {
        let index = self.index(route);
        let pending = self.channels.get_mut(index)?.1.as_mut();
        pending.filter(|pending| pending.route == *route)
    }

    /// Nothing if the call has already ended.
    pub fn end(&mut self, wire: &mut Wire<impl Host>, route: &Route) -> Option<Call> {
        self.pending(route)?;
        let index = self.index(route);
        wire.discard(self.channels[index].1.take()?.request);
        self.idle.push(index);
        Some(Call::of(route))
    }

    /// Repeats the requests that are due, and hands the calls that have run out of time to `fail`.
    pub fn repeat(
        &mut self,
        wire: &mut Wire<impl Host>,
        now: Duration,
        mut fail: impl FnMut(Call),
    ) {
        if self.next_due.take_if(|due| *due <= now).is_none() {
            return;
        }
        for index in 0..self.channels.len() {
            let Some(pending) = &mut self.channels[index].1 else {
                continue;
            };
            let route = pending.route;
            if now >= pending.heard_at + PATIENCE {
                self.end(wire, &route).map(&mut fail);
                continue;
            }
            if now >= pending.repeat_at {
                wire.send(&route, layout::REQUEST, Some(&pending.request));
                pending.delay = LONGEST_DELAY.min(2 * pending.delay);
                pending.repeat_at = now + pending.delay;
            }
            let due = pending.repeat_at;
            self.next_due = Some(self.next_due.map_or(due, |other| other.min(due)));
        }
    }
}
