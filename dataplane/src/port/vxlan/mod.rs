//! VXLAN: this host's endpoints, its tunnels and their peers. A change makes a new [`Overlay`].

pub mod header;
mod hop;
mod table;

use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;
use weft_abi::{Address, Counter, Plain};
use weft_runtime::Frame;
use weft_runtime::wire::{Ethernet, Mac};

pub use self::header::looks_like_vxlan;
use self::hop::Hop;
use self::table::Table;
use super::{NetworkId, TunnelSettings};
use crate::discovery::Message;

#[derive(Default)]
pub struct Overlay {
    /// By the network that each is on, and its address.
    endpoints: HashMap<(NetworkId, Address), Endpoint>,
    tunnels: HashMap<NetworkId, Tunnel>,
}

pub struct Endpoint {
    pub mac: Mac,
    hops: HashMap<Address, Arc<Hop>>,
}

pub struct Tunnel {
    vni: u32,
    address: Address,
    mac: Mac,
    peers: Vec<Peer>,
    numbers: HashMap<Address, u16>,
    /// With one peer there is no choice to make.
    table: Option<Arc<Table>>,
}

pub struct Peer {
    address: Address,
    hop_address: Address,
    pub hop: Arc<Hop>,
}

fn question((sender, sender_mac): (Address, Mac), target: Address) -> Message {
    Message {
        is_question: true,
        sender,
        sender_mac,
        target,
    }
}

impl Overlay {
    /// It keeps what `old` has learned, where that still holds.
    pub fn new(tunnels: &[TunnelSettings], old: &Self) -> Self {
        let mut overlay = Self::default();
        for settings in tunnels {
            let tunnel = overlay.tunnel_for(settings, old);
            overlay.tunnels.insert(settings.network, tunnel);
        }
        overlay
    }

    fn tunnel_for(&mut self, settings: &TunnelSettings, old: &Self) -> Tunnel {
        let key = (settings.network.underlay(), settings.address.addr().into());
        let endpoint = self.endpoints.entry(key).or_insert_with(|| Endpoint {
            mac: settings.mac,
            hops: HashMap::default(),
        });
        let peer = |&peer: &IpAddr| {
            let gateway = (settings.gateway).filter(|_| !settings.address.contains(&peer));
            let hop_address = gateway.unwrap_or(peer).into();
            let known = (old.endpoints.get(&key)).and_then(|old| old.hops.get(&hop_address));
            let hop = endpoint.hops.entry(hop_address);
            Peer {
                address: peer.into(),
                hop_address,
                hop: (hop.or_insert_with(|| known.cloned().unwrap_or_default())).clone(),
            }
        };
        let peers: Vec<Peer> = settings.peers.iter().map(peer).collect();
        let numbers = peers.iter().map(|peer| peer.address).zip(0..).collect();
        let same = (old.tunnels.get(&settings.network)).filter(|old| old.numbers == numbers);
        Tunnel {
            vni: settings.network.vni,
            address: key.1,
            mac: settings.mac,
            table: match same {
                Some(old) => old.table.clone(),
                None => (peers.len() > 1).then(|| Arc::new(Table::new())),
            },
            peers,
            numbers,
        }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.tunnels.is_empty()
    }

    #[inline(always)]
    pub fn tunnel(&self, network: NetworkId) -> Option<&Tunnel> {
        self.tunnels.get(&network)
    }

    #[inline(always)]
    pub fn endpoint(&self, network: NetworkId, address: Address) -> Option<&Endpoint> {
        self.endpoints.get(&(network, address))
    }

    pub fn endpoints(&self) -> impl Iterator<Item = (NetworkId, Address)> {
        self.endpoints.keys().copied()
    }

    /// A question for each hop that is not known, so that the first packet need not be lost.
    pub fn questions(&self, now: u64) -> impl Iterator<Item = (NetworkId, Message)> {
        self.endpoints.iter().flat_map(move |(key, endpoint)| {
            let due = endpoint
                .hops
                .iter()
                .filter(move |(_, hop)| hop.look_up(now).ask);
            due.map(|(&target, _)| (key.0, question((key.1, endpoint.mac), target)))
        })
    }

    /// Leaves the frame within a parsed packet for an endpoint, and returns its network.
    #[inline(always)]
    pub fn unwrap(&self, underlay: NetworkId, frame: &mut Frame) -> Result<NetworkId, Counter> {
        let (vni, ip) = (header::vni(frame).zip(frame.ip())).ok_or(Counter::DropNoTenant)?;
        let network = NetworkId { vni, ..underlay };
        let tunnel = (self.tunnel(network)).filter(|tunnel| tunnel.address == ip.destination);
        let tunnel = tunnel.ok_or(Counter::DropNoTenant)?;
        let &peer = (tunnel.numbers.get(&ip.source)).ok_or(Counter::DropForbidden)?;
        header::unwrap(frame);
        let inner = Ethernet::read(frame.bytes(), 0).ok_or(Counter::DropMalformed)?;
        if let Some(table) = &tunnel.table {
            table.learn(inner.source, peer);
        }
        Ok(network)
    }
}

impl Endpoint {
    /// Only a hop's address is remembered.
    pub fn hear(&self, message: &Message) {
        if let Some(hop) = self.hops.get(&message.sender)
            && message.sender_mac[0] & 1 == 0
        {
            hop.learn(message.sender_mac);
        }
    }
}

impl Tunnel {
    /// The peer that has this frame's receiver, or else all of them.
    #[inline(always)]
    pub fn peers_for(&self, frame: &Frame) -> &[Peer] {
        let known = self.table.as_ref().and_then(|table| {
            let number = usize::from(table.find(Mac::read(frame.bytes(), 0)?)?);
            self.peers.get(number..=number)
        });
        known.unwrap_or(&self.peers)
    }

    pub fn question(&self, peer: &Peer) -> Message {
        question((self.address, self.mac), peer.hop_address)
    }

    /// `hop` is the MAC address of the peer's next hop.
    #[inline(always)]
    pub fn wrap(&self, frame: &mut Frame, peer: &Peer, hop: Mac) {
        header::wrap(frame, (self.address, peer.address), self.vni);
        frame.set_macs(hop, self.mac);
    }
}
