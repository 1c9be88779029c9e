//! The latest call on each of the clients' channels, so that none is carried out twice.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use super::client::PATIENCE;
use super::layout;
use super::wire::{Message, Route, Wire};
use crate::host::Host;

const MOST_CHANNELS: usize = 65_536;
/// A client has given up long before its channel is forgotten.
const LINGER: Duration = PATIENCE.saturating_mul(3);

pub enum Stage {
    /// The request has not been taken in yet.
    New,
    Fetching,
    /// The application has it.
    Working,
    Answered(Message),
    Over,
}

struct Channel {
    route: Route,
    stage: Stage,
    heard_at: Duration,
}

#[derive(Default)]
pub struct Server {
    channels: BTreeMap<(SocketAddr, u32), Channel>,
    /// When to look for channels to forget.
    pub next_due: Option<Duration>,
}

fn retire(wire: &mut Wire<impl Host>, stage: &mut Stage, next: Stage) {
    if let Stage::Answered(response) = std::mem::replace(stage, next) {
        wire.discard(response);
    }
}

impl Server {
    /// The stage of this call, unless a later one has taken its channel.
    pub fn stage(&mut self, route: &Route) -> Option<&mut Stage> {
        let channel = self.channels.get_mut(&(route.remote, route.channel))?;
        (channel.route == *route).then_some(&mut channel.stage)
    }

    /// Answers a request that has been seen before, and otherwise returns its stage, which is new.
    pub fn admit(
        &mut self,
        wire: &mut Wire<impl Host>,
        route: &Route,
        now: Duration,
    ) -> Option<&mut Stage> {
        let key = (route.remote, route.channel);
        if self.channels.len() == MOST_CHANNELS && !self.channels.contains_key(&key) {
            return None;
        }
        self.next_due.get_or_insert(now + LINGER);
        let channel = self.channels.entry(key).or_insert(Channel {
            route: *route,
            stage: Stage::New,
            heard_at: now,
        });
        // A later call shows that the client has finished with the last.
        if (route.sequence.wrapping_sub(channel.route.sequence) as i32) > 0 {
            retire(wire, &mut channel.stage, Stage::New);
            channel.route = *route;
        }
        if channel.route != *route {
            return None;
        }
        channel.heard_at = now;
        match &channel.stage {
            Stage::New => return Some(&mut channel.stage),
            Stage::Fetching | Stage::Working => wire.send(route, layout::WORKING, None),
            Stage::Answered(response) => wire.send(route, layout::RESPONSE, Some(response)),
            Stage::Over => {}
        }
        None
    }

    /// The client has the response.
    pub fn finish(&mut self, wire: &mut Wire<impl Host>, route: &Route) {
        if let Some(stage @ Stage::Answered(_)) = self.stage(route) {
            retire(wire, stage, Stage::Over);
        }
    }

    pub fn forget(&mut self, wire: &mut Wire<impl Host>, now: Duration) {
        if self.next_due.is_none_or(|due| now < due) {
            return;
        }
        self.channels.retain(|_, channel| {
            let is_kept = now < channel.heard_at + LINGER;
            if !is_kept {
                retire(wire, &mut channel.stage, Stage::Over);
            }
            is_kept
        });
        self.next_due = (!self.channels.is_empty()).then_some(now + PATIENCE);
    }
}
