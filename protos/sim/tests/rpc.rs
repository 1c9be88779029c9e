//! The RPC's real handlers and guest side, in virtual time.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use weft_abi::Counter;
use weft_guest_driver::Shared;
use weft_protos::rpc::{Call, Config, Error, Event, Request, Rpc};
use weft_sim::{Link, Network, Node, NodeId, Packet};

const LONG: Duration = Duration::from_secs(600);

fn server(number: usize) -> SocketAddr {
    ["10.0.0.1:7", "[fd00::1]:7"][number % 2].parse().unwrap()
}

fn to_vec(payload: Shared<'_>) -> Vec<u8> {
    let mut bytes = vec![0; payload.len()];
    payload.read_bytes(0, &mut bytes);
    bytes
}

struct End {
    node: NodeId,
    rpc: Rpc<Node>,
    /// Requests that have not been answered yet.
    requests: Vec<(Request, Vec<u8>)>,
    served: HashSet<Request>,
    /// In the order that they ended. A call that failed has no bytes.
    ended: Vec<(Call, Option<Vec<u8>>)>,
}

impl End {
    fn new(network: &mut Network, number: u8, lanes: u32) -> Self {
        let addresses = [format!("10.0.0.{number}"), format!("fd00::{number}")];
        let node = network.add(Node::with_lanes(
            &addresses.map(|ip| ip.parse().unwrap()),
            lanes,
        ));
        Self {
            node,
            rpc: Rpc::load(&mut network[node], 7, &Config::default()).unwrap(),
            requests: Vec::new(),
            served: HashSet::new(),
            ended: Vec::new(),
        }
    }

    fn poll(&mut self, network: &Network) {
        self.rpc.poll(&network[self.node], |event| match event {
            Event::Request(request, payload) => {
                assert!(self.served.insert(request), "a call came twice");
                self.requests.push((request, to_vec(payload)));
            }
            Event::Response(call, payload) => self.ended.push((call, Some(to_vec(payload)))),
            Event::Failed(call) => self.ended.push((call, None)),
        });
    }

    /// Answers each request with its bytes, or with `short` with the first eight.
    fn serve(&mut self, network: &Network, short: bool) {
        self.poll(network);
        self.requests.retain(|(request, bytes)| {
            let length = if short {
                bytes.len().min(8)
            } else {
                bytes.len()
            };
            self.rpc.reply(*request, &bytes[..length]) == Err(Error::Busy)
        });
    }

    fn call(&mut self, network: &Network, length: usize) -> Call {
        self.rpc
            .call(&network[self.node], server(0), &vec![1; length])
            .unwrap()
    }
}

fn pair(seed: u64, link: Link, lanes: u32) -> (Network, End, End) {
    let mut network = Network::new(seed);
    network.link = link;
    let (server, client) = (
        End::new(&mut network, 1, lanes),
        End::new(&mut network, 2, lanes),
    );
    (network, server, client)
}

#[test]
fn every_call_is_carried_out_once_through_loss_and_restarts() {
    for seed in 0..24 {
        let mut random = fastrand::Rng::with_seed(seed);
        let link = Link {
            loss: [0.0, 0.01, 0.05, 0.2][seed as usize % 4],
            duplication: 0.05,
            reordering: random.f64() * 0.2,
            corruption: 0.01,
            ..Link::default()
        };
        let (mut network, mut far, mut near) = pair(seed, link, random.u32(1..3));
        for node in [far.node, near.node] {
            network[node].crashes = if seed % 3 == 0 { 0.02 } else { 0.0 };
        }
        let mut unsent: Vec<Vec<u8>> = (0..100)
            .map(|_| {
                let most = [2, 1410, 3000, 200_000][random.usize(..4)];
                (0..random.usize(..most)).map(|_| random.u8(..)).collect()
            })
            .collect();
        let mut sent = HashMap::new();
        let is_done = network.run_until(LONG, |network| {
            while let Some(bytes) = unsent.last()
                && let Ok(call) = near
                    .rpc
                    .call(&network[near.node], server(sent.len()), bytes)
            {
                sent.insert(call, unsent.pop());
            }
            far.serve(network, false);
            near.poll(network);
            near.ended.len() == 100
        });
        assert!(is_done && far.served.len() == 100, "seed {seed}");
        assert!(
            near.ended.iter().all(|(call, bytes)| sent[call] == *bytes),
            "seed {seed}"
        );
        let is_clean = network.run_until(LONG, |network| {
            far.poll(network);
            near.poll(network);
            far.rpc.buffered() + near.rpc.buffered() == 0
        });
        assert!(is_clean, "seed {seed}");
    }
}

fn narrow() -> Link {
    Link {
        rate: Some(125_000_000),
        queue: 32_000,
        ..Link::default()
    }
}

#[test]
fn shorter_messages_overtake_longer_ones() {
    let (mut network, mut far, mut near) = pair(1, narrow(), 1);
    let calls = [1_000_000, 300_000, 20_000, 10].map(|length| near.call(&network, length));
    network.run_until(LONG, |network| {
        far.serve(network, true);
        near.poll(network);
        near.ended.len() == calls.len()
    });
    assert!(
        near.ended
            .iter()
            .map(|ended| &ended.0)
            .eq(calls.iter().rev())
    );
    // The link takes 11 ms to carry them.
    assert!(
        network.now() < Duration::from_millis(13),
        "{:?}",
        network.now()
    );
}

#[test]
fn credits_keep_many_senders_from_overflowing_a_short_queue() {
    let (mut network, mut far, _) = pair(1, narrow(), 1);
    let mut clients: Vec<_> = (3..13)
        .map(|number| End::new(&mut network, number, 1))
        .collect();
    clients
        .iter_mut()
        .for_each(|client| _ = client.call(&network, 400_000));
    assert!(network.run_until(Duration::from_millis(40), |network| {
        far.serve(network, true);
        clients.iter_mut().for_each(|client| client.poll(network));
        clients.iter().all(|client| client.ended.len() == 1)
    }));
    let sent = clients
        .iter()
        .map(|client| network[client.node].counters().get(Counter::Sent));
    assert_eq!(
        sent.sum::<u64>(),
        network[far.node].counters().get(Counter::Received)
    );
}

#[test]
fn a_slow_server_is_waited_for_and_a_dead_one_is_not() {
    let (mut network, mut far, mut near) = pair(1, Link::default(), 1);
    let call = near.call(&network, 50_000);
    let mut has_ended = |network: &mut Network| {
        far.poll(network);
        near.poll(network);
        !near.ended.is_empty()
    };
    assert!(!network.run_until(Duration::from_secs(100), &mut has_ended));
    network.link.loss = 1.0;
    assert!(network.run_until(Duration::from_secs(11), &mut has_ended));
    assert_eq!(near.ended, [(call, None)]);
}

#[test]
fn bad_calls_and_settings_are_refused() {
    let (mut network, _, mut near) = pair(1, Link::default(), 1);
    let outcome = near
        .rpc
        .call(&network[near.node], server(0), &vec![0; 2 << 20]);
    assert_eq!(outcome, Err(Error::TooLong));
    let mut config = Config::default();
    config.credits = 0;
    let refusal = Rpc::load(&mut network[near.node], 8, &config)
        .err()
        .unwrap();
    assert!(refusal.to_string().contains("1 to 64 credits"));
}

#[test]
fn damaged_packets_break_nothing_and_leak_nothing() {
    let (mut network, mut far, mut near) = pair(1, Link::default(), 1);
    let mut random = fastrand::Rng::with_seed(1);
    network.set_filter(move |packet: &mut Packet, now| {
        if now < Duration::from_secs(1) && random.u8(..10) == 0 {
            packet.is_trusted = true;
            packet.bytes[random.usize(4..32)] = random.u8(..) >> random.u8(..8);
            packet.bytes.truncate(random.usize(..20_000));
        }
        true
    });
    let stranger = Packet::new(
        IpAddr::from([10, 0, 0, 9]),
        server(0).ip(),
        254,
        vec![0, 7, 0, 7],
    );
    network.inject(stranger);
    (0..200).for_each(|number| _ = near.call(&network, 80 * number));
    assert!(network.run_until(LONG, |network| {
        far.served.clear();
        far.serve(network, false);
        near.poll(network);
        near.ended.len() == 200 && far.rpc.buffered() + near.rpc.buffered() == 0
    }));
    assert_eq!(network[far.node].counters().get(Counter::DropFault), 0);
}
