//! Two nodes that run TCP, and transfers between them.

use std::net::{Shutdown, SocketAddr};
use std::sync::LazyLock;
use std::time::Duration;

use weft_abi::Counter;
use weft_protos::tcp::{Config, Connection, Error, Event, Listener, Options, Tcp, Usage};
use weft_sim::{Link, Network, Node, NodeId};

pub const V4: &str = "10.0.0.2:80";
pub const V6: &str = "[fd00::2]:80";
pub const LONG: Duration = Duration::from_secs(3600);
const PERIOD: usize = 100_003;

/// The next bytes of the stream that every test sends, from `position` on.
pub fn pattern(position: usize, most: usize) -> &'static [u8] {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut random = fastrand::Rng::with_seed(1);
        (0..PERIOD)
            .map(|_| random.u8(..))
            .collect::<Vec<_>>()
            .repeat(2)
    });
    &BYTES[position % PERIOD..][..most.min(PERIOD)]
}

pub struct End {
    pub node: NodeId,
    pub tcp: Tcp<Node>,
    pub events: Vec<Event>,
}

impl End {
    pub fn new(network: &mut Network, number: u8, lanes: u32, config: &Config<'_>) -> Self {
        let addresses = [format!("10.0.0.{number}"), format!("fd00::{number}")];
        let addresses = addresses.map(|address| address.parse().unwrap());
        let node = network.add(Node::with_lanes(&addresses, lanes));
        Self {
            node,
            tcp: Tcp::load(&mut network[node], config).unwrap(),
            events: Vec::new(),
        }
    }

    pub fn poll(&mut self, network: &mut Network) {
        self.tcp.poll(&mut network[self.node], &mut self.events);
    }

    pub fn usage(&mut self, network: &Network) -> Usage {
        self.tcp.slow_path().usage(&network[self.node])
    }

    pub fn error(&self, connection: Connection) -> Option<Error> {
        self.tcp.streams().readiness(connection).unwrap().error
    }
}

pub struct Pair {
    pub network: Network,
    pub client: End,
    pub server: End,
    pub listener: Listener,
    pub options: Options,
}

impl Pair {
    pub fn new(seed: u64, link: Link) -> Self {
        Self::with(seed, link, 1, &Config::default(), Options::default())
    }

    pub fn with(seed: u64, link: Link, lanes: u32, config: &Config<'_>, options: Options) -> Self {
        let mut network = Network::new(seed);
        network.link = link;
        let client = End::new(&mut network, 1, lanes, config);
        let mut server = End::new(&mut network, 2, lanes, config);
        let (node, any) = (&mut network[server.node], "[::]:80".parse().unwrap());
        Self {
            listener: server.tcp.listen(node, any, 1000, &options).unwrap(),
            network,
            client,
            server,
            options,
        }
    }

    /// Runs until `done`, which gets the client and the server. False if `limit` passes first.
    pub fn run(
        &mut self,
        limit: Duration,
        mut done: impl FnMut(&mut End, &mut End) -> bool,
    ) -> bool {
        self.network.run_until(limit, |network| {
            self.client.poll(network);
            self.server.poll(network);
            done(&mut self.client, &mut self.server)
        })
    }

    #[track_caller]
    pub fn until(&mut self, done: impl FnMut(&mut End, &mut End) -> bool) {
        assert!(self.run(LONG, done), "it never happened");
    }

    pub fn pass(&mut self, time: Duration) {
        self.run(time, |_, _| false);
    }

    pub fn start(&mut self, to: &str) -> Connection {
        let (node, to) = (
            &mut self.network[self.client.node],
            to.parse::<SocketAddr>(),
        );
        self.client
            .tcp
            .connect(node, to.unwrap(), &self.options)
            .unwrap()
    }

    /// The client's end and the server's.
    pub fn connect(&mut self, to: &str) -> (Connection, Connection) {
        let (near, listener, mut far) = (self.start(to), self.listener, None);
        // If the last segment of the handshake is lost, the server's retransmission mends it.
        self.until(|_, server| {
            far = server.tcp.accept(listener).ok();
            far.is_some()
        });
        (near, far.unwrap())
    }

    /// Has each connection's ends send `lengths` and close, acting only on events. Returns how
    /// long that took.
    pub fn exchange(&mut self, all: &[(Connection, Connection)], lengths: [usize; 2]) -> Duration {
        let started = self.network.now();
        let mut nears: Vec<_> = all.iter().map(|ends| Flow::new(ends.0, lengths)).collect();
        let reversed = [lengths[1], lengths[0]];
        let mut fars: Vec<_> = all.iter().map(|ends| Flow::new(ends.1, reversed)).collect();
        nears
            .iter_mut()
            .for_each(|flow| flow.step(&mut self.client.tcp));
        fars.iter_mut()
            .for_each(|flow| flow.step(&mut self.server.tcp));
        let is_done = self.run(LONG, |client, server| {
            Flow::step_all(&mut nears, client) & Flow::step_all(&mut fars, server)
        });
        assert!(is_done, "it stalled: {:?} and {:?}", nears[0], fars[0]);
        self.network.now() - started
    }

    /// Closes everything, and checks that nothing is left behind.
    pub fn finish(mut self, all: &[(Connection, Connection)]) {
        for &(near, far) in all {
            let _ = (self.client.tcp.close(near), self.server.tcp.close(far));
        }
        let node = &mut self.network[self.server.node];
        (self
            .server
            .tcp
            .slow_path()
            .close_listener(node, self.listener))
        .unwrap();
        self.until(|client, server| {
            client.tcp.slow_path().is_idle() && server.tcp.slow_path().is_idle()
        });
        for end in [&mut self.client, &mut self.server] {
            assert_eq!(end.usage(&self.network).buffer_bytes, 0, "pages were lost");
            assert_eq!(self.network[end.node].counters().get(Counter::DropFault), 0);
        }
    }
}

/// One end of a transfer.
#[derive(Debug)]
struct Flow {
    connection: Connection,
    /// To send, and to receive.
    lengths: [usize; 2],
    sent: usize,
    received: usize,
    is_shut: bool,
    has_ended: bool,
}

impl Flow {
    fn new(connection: Connection, lengths: [usize; 2]) -> Self {
        Self {
            connection,
            lengths,
            sent: 0,
            received: 0,
            is_shut: false,
            has_ended: false,
        }
    }

    fn step_all(flows: &mut [Self], end: &mut End) -> bool {
        for event in end.events.drain(..) {
            let named = |flow: &&mut Self| event == Event::Connection(flow.connection);
            flows
                .iter_mut()
                .filter(named)
                .for_each(|flow| flow.step(&mut end.tcp));
        }
        flows.iter().all(|flow| flow.is_shut && flow.has_ended)
    }

    fn step(&mut self, tcp: &mut Tcp<Node>) {
        while self.sent < self.lengths[0] {
            // Writes and reads of odd sizes meet the ends of pages in every way.
            let most = (self.lengths[0] - self.sent).min(1 + self.sent * 7 % 50_021);
            match tcp.send(self.connection, pattern(self.sent, most)) {
                Err(Error::WouldBlock) => break,
                outcome => self.sent += outcome.unwrap(),
            }
        }
        if self.sent == self.lengths[0] && !std::mem::replace(&mut self.is_shut, true) {
            tcp.shutdown(self.connection, Shutdown::Write).unwrap();
        }
        let mut bytes = [0; 20_011];
        while !self.has_ended {
            let most = 1 + self.received * 13 % bytes.len();
            let length = match tcp.receive(self.connection, &mut bytes[..most]) {
                Err(Error::WouldBlock) => break,
                outcome => outcome.unwrap(),
            };
            assert!(
                bytes[..length] == *pattern(self.received, length),
                "wrong bytes"
            );
            self.received += length;
            self.has_ended = length == 0;
            assert!(
                !self.has_ended || self.received == self.lengths[1],
                "cut short"
            );
        }
    }
}
