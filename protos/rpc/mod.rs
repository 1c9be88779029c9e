//! Remote calls for one data centre: whole messages, each call carried out at most once, and no
//! call held up behind another.
//!
//! ```no_run
//! use std::time::Duration;
//! use weft_guest_driver::{Device, Options};
//! use weft_protos::rpc::{Config, Event, Rpc};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let mut device = Device::find(&Options::default())?;
//! let mut rpc = Rpc::load(&mut device, 7, &Config::default())?;
//! loop {
//!     let mut lengths = Vec::new();
//!     rpc.wait(&mut device, Duration::from_secs(60))?;
//!     rpc.poll(&device, |event| {
//!         if let Event::Request(request, payload) = event {
//!             lengths.push((request, payload.len()));
//!         }
//!     });
//!     for (request, length) in lengths {
//!         rpc.reply(request, &length.to_le_bytes())?;
//!     }
//! }
//! # }
//! ```

mod client;
#[doc(hidden)]
pub mod layout;
mod server;
mod wire;

use std::net::SocketAddr;
use std::time::Duration;

use weft_abi::Address;
use weft_guest_driver::{self as driver, Device, Shared};

use self::client::Client;
use self::layout::{Entry, Header, MAX_CREDITS, PIECE, Settings};
use self::server::{Server, Stage};
use self::wire::{Route, Wire};
use crate::host::{Host, Inbound};

/// The handlers, as an object file.
pub const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/rpc.o"));

const QUEUE_BYTES: u32 = 512 << 10;
const BATCH: usize = 256;
const IPV6_HEADER: usize = 40;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The arena for messages of more than one packet. The longest takes a quarter of it.
    pub buffer_bytes: u32,
    /// How many packets of long messages may be on their way to a lane, from 1 to 64. It should
    /// cover a round trip: fewer leave the link idle, and more make short messages wait.
    pub credits: u32,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            buffer_bytes: 4 << 20,
            credits: 16,
        }
    }
}

/// Names a call that was made here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Call(u32, u32);

impl Call {
    fn of(route: &Route) -> Self {
        Self(route.channel, route.sequence)
    }
}

/// A call that has come in, and needs a [reply](Rpc::reply).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request(Route);

impl Request {
    pub fn client(&self) -> SocketAddr {
        self.0.remote
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    Request(Request, Shared<'a>),
    Response(Call, Shared<'a>),
    /// The server was silent for ten seconds, or its response is too long for the buffers here.
    /// It may have carried the call out.
    Failed(Call),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("too many calls or bytes are in flight: poll, and try again")]
    Busy,
    #[error("a message may take a quarter of the buffers: load the RPC with more `buffer_bytes`")]
    TooLong,
    #[error("the tenant has no address of the server's IP version")]
    NoAddress,
    #[error("the request has been answered, or its client has given up")]
    Stale,
}

/// One port, which both makes calls and serves them.
pub struct Rpc<H: Host = Device> {
    program: H::Program,
    receiver: H::Inbound,
    wire: Wire<H>,
    client: Client,
    server: Server,
    addresses: Vec<Address>,
}

impl<H: Host> Rpc<H> {
    pub fn load(host: &mut H, port: u16, config: &Config) -> driver::Result<Self> {
        let least_mtu = IPV6_HEADER + size_of::<Header>() + PIECE as usize;
        let problem = if (host.mtu() as usize) < least_mtu {
            format!(
                "the RPC needs an MTU of {least_mtu}, and the tenant has {}",
                host.mtu()
            )
        } else if !(1..=MAX_CREDITS).contains(&config.credits) {
            format!(
                "the RPC takes 1 to {MAX_CREDITS} credits, not {}",
                config.credits
            )
        } else if !(64 << 10..=1 << 30).contains(&config.buffer_bytes) {
            format!(
                "the RPC's buffers take 64 KiB to 1 GiB, not {} bytes",
                config.buffer_bytes
            )
        } else {
            let program = host.load_object(OBJECT)?;
            return Self::start(host, program, port, config)
                .inspect_err(|_| _ = host.unload(program));
        };
        Err(driver::Error::Invalid(problem))
    }

    fn start(
        host: &mut H,
        program: H::Program,
        port: u16,
        config: &Config,
    ) -> driver::Result<Self> {
        host.claim(program, layout::PROTOCOL as u8, port..=port)?;
        let sender = host.open_sender(program, QUEUE_BYTES)?;
        let wire = Wire::new(host, sender, port, config.buffer_bytes)?;
        let receiver = host.open_receiver(QUEUE_BYTES)?;
        let settings = Settings {
            queue: receiver.index(),
            credits: config.credits,
        };
        host.map(program, "settings", 0)?
            .memory()
            .write(0, &settings);
        Ok(Self {
            program,
            receiver,
            wire,
            client: Client::new(host.secret()? as u32),
            server: Server::default(),
            addresses: host.addresses().into_iter().map(Address::from).collect(),
        })
    }

    /// Drops every call, and gives back the port, queues and memory. Call it if the device is to be
    /// used afterwards: until then the handlers write to that memory.
    pub fn unload(self, host: &mut H) -> driver::Result<()> {
        host.unload(self.program)?;
        host.close_receiver(self.receiver)
    }

    pub fn program(&self) -> H::Program {
        self.program
    }

    /// The bytes of long messages that are held now.
    pub fn buffered(&self) -> usize {
        self.wire.buffered()
    }

    /// Starts a call, which ends with an [`Event::Response`] or an [`Event::Failed`].
    pub fn call(&mut self, host: &H, to: SocketAddr, request: &[u8]) -> Result<Call, Error> {
        self.call_with(host, to, request.len(), |room| {
            _ = room.write_bytes(0, request)
        })
    }

    /// Like [`Rpc::call`], with `fill` writing the request in place.
    pub fn call_with(
        &mut self,
        host: &H,
        to: SocketAddr,
        length: usize,
        fill: impl FnOnce(Shared<'_>),
    ) -> Result<Call, Error> {
        let to = SocketAddr::new(to.ip().to_canonical(), to.port());
        let local = self
            .addresses
            .iter()
            .find(|own| own.is_v4() == to.is_ipv4());
        let route = self
            .client
            .next_route(*local.ok_or(Error::NoAddress)?, to)?;
        let request = self.wire.compose(&route, length, fill)?;
        self.wire.send(&route, layout::REQUEST, Some(&request));
        self.client.start(route, request, host.now());
        Ok(Call::of(&route))
    }

    pub fn reply(&mut self, Request(route): Request, response: &[u8]) -> Result<(), Error> {
        let Some(stage @ Stage::Working) = self.server.stage(&route) else {
            return Err(Error::Stale);
        };
        let fill = |room: Shared<'_>| _ = room.write_bytes(0, response);
        let response = self.wire.compose(&route, response.len(), fill)?;
        self.wire.send(&route, layout::RESPONSE, Some(&response));
        *stage = Stage::Answered(response);
        Ok(())
    }

    /// Ends a batch of calls and replies: wakes the host if it sleeps.
    pub fn flush(&mut self) {
        self.wire.flush();
    }

    /// Hands a batch of events to `visit`, repeats what is due, and flushes. It never blocks.
    pub fn poll(&mut self, host: &H, mut visit: impl FnMut(Event<'_>)) {
        let mut inbox = Inbox {
            wire: &mut self.wire,
            client: &mut self.client,
            server: &mut self.server,
            now: host.now(),
        };
        self.receiver
            .receive(BATCH, |entry| _ = inbox.take(entry, &mut visit));
        let now = inbox.now;
        (self.client).repeat(&mut self.wire, now, |call| visit(Event::Failed(call)));
        self.server.forget(&mut self.wire, now);
        self.wire.flush();
    }
}

impl Rpc {
    /// Flushes, and sleeps until there may be something for [`Rpc::poll`] to do, or for `timeout`.
    pub fn wait(&mut self, device: &mut Device, timeout: Duration) -> driver::Result<()> {
        let due = self.client.next_due.into_iter().chain(self.server.next_due);
        let now = Host::now(device);
        let most = due
            .map(|due| due.saturating_sub(now))
            .fold(timeout, Duration::min);
        match self.wire.flush() {
            true => device.wait(&[&self.receiver], most),
            false => device.wait(&[&self.receiver, &self.wire.sender], most),
        }
        .map(drop)
    }
}

/// Takes what the handlers push.
struct Inbox<'a, H: Host> {
    wire: &'a mut Wire<H>,
    client: &'a mut Client,
    server: &'a mut Server,
    now: Duration,
}

impl<H: Host> Inbox<'_, H> {
    fn take(&mut self, bytes: Shared<'_>, visit: &mut impl FnMut(Event<'_>)) -> Option<()> {
        let entry: Entry = bytes.read(0)?;
        let (header, payload) = (entry.header, bytes.skip(size_of::<Entry>())?);
        if entry.kind != layout::PACKET {
            return self.end_transfer(header.token, entry.kind == layout::DONE, visit);
        }
        let route = Route {
            local: entry.local,
            remote: SocketAddr::new(entry.remote.into(), u16::from_be(header.source)),
            channel: header.channel,
            sequence: header.sequence,
        };
        let is_long = header.length > 0;
        match header.kind.into() {
            layout::REQUEST => {
                let stage = self.server.admit(self.wire, &route, self.now)?;
                if !is_long {
                    *stage = Stage::Working;
                    visit(Event::Request(Request(route), payload));
                    return None;
                }
                match self.wire.fetch(&route, &header) {
                    Ok(()) => *stage = Stage::Fetching,
                    Err(Error::Busy) => self.wire.send(&route, layout::WORKING, None),
                    Err(_) => *stage = Stage::Over,
                }
            }
            layout::RESPONSE if is_long => {
                let pending = self.client.pending(&route)?;
                pending.heard_at = self.now;
                if !pending.is_fetching {
                    match self.wire.fetch(&route, &header) {
                        Err(Error::TooLong) => {
                            visit(Event::Failed(self.client.end(self.wire, &route)?))
                        }
                        outcome => pending.is_fetching = outcome.is_ok(),
                    }
                }
            }
            layout::RESPONSE => visit(Event::Response(
                self.client.end(self.wire, &route)?,
                payload,
            )),
            layout::WORKING => self.client.pending(&route)?.heard_at = self.now,
            layout::RECEIVED => self.server.finish(self.wire, &route),
            _ => {}
        }
        None
    }

    /// A transfer that has failed starts again with the next offer, if one comes.
    fn end_transfer(
        &mut self,
        token: u32,
        is_whole: bool,
        visit: &mut impl FnMut(Event<'_>),
    ) -> Option<()> {
        let transfer = self.wire.end(token)?;
        let route = transfer.route;
        if transfer.kind? == layout::REQUEST {
            let stage = self.server.stage(&route)?;
            *stage = if is_whole { Stage::Working } else { Stage::New };
            if is_whole {
                visit(Event::Request(Request(route), self.wire.payload(&transfer)));
            }
        } else if is_whole {
            let call = self.client.end(self.wire, &route)?;
            self.wire.send(&route, layout::RECEIVED, None);
            visit(Event::Response(call, self.wire.payload(&transfer)));
        } else {
            self.client.pending(&route)?.is_fetching = false;
        }
        None
    }
}
