//! Which local ports are reserved, and which are claimed from the device.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::host::Host;
use crate::tcp::{Error, Result};

const PROTOCOL: u8 = 6;
const ALL: RangeInclusive<u16> = 0..=u16::MAX;

pub struct Ports {
    /// The ephemeral ports that it began with, and all that it picks from now.
    ephemeral: RangeInclusive<u16>,
    choices: Vec<u16>,
    /// The ranges that are claimed for good.
    blocks: Vec<RangeInclusive<u16>>,
    /// The other claimed ports, each with how many listeners and connections hold it.
    singles: BTreeMap<u16, u32>,
    /// Those that may have no holder left.
    doubtful: Vec<u16>,
    reserved: BTreeMap<u16, u32>,
    turn: u32,
}

impl Ports {
    pub fn new(ephemeral: RangeInclusive<u16>) -> Self {
        Self {
            choices: ephemeral.clone().collect(),
            ephemeral,
            blocks: Vec::new(),
            singles: BTreeMap::new(),
            doubtful: Vec::new(),
            reserved: BTreeMap::new(),
            turn: 0,
        }
    }

    /// The first ephemeral port that is not reserved and `suits`. As in RFC 6056, each search goes
    /// on from the last, at an `offset` that depends on the peer.
    pub fn pick(&mut self, offset: u32, mut suits: impl FnMut(u16) -> bool) -> Result<u16> {
        let count = self.choices.len() as u32;
        for _ in 0..count {
            self.turn = (self.turn + 1) % count;
            let port = self.choices[((offset % count + self.turn) % count) as usize];
            if !self.reserved.contains_key(&port) && suits(port) {
                return Ok(port);
            }
        }
        Err(Error::AddressUnavailable)
    }

    pub fn reserve(&mut self, port: u16) -> Result<u16> {
        let port = match port {
            0 => self.pick(0, |_| true).map_err(|_| Error::AddressInUse)?,
            port => port,
        };
        *self.reserved.entry(port).or_default() += 1;
        Ok(port)
    }

    pub fn unreserve(&mut self, port: u16) {
        if let Some(count @ 2..) = self.reserved.remove(&port) {
            self.reserved.insert(port, count - 1);
        }
    }

    pub fn claim_all<H: Host>(
        &mut self,
        host: &mut H,
        program: H::Program,
    ) -> weft_guest_driver::Result<()> {
        host.claim(program, PROTOCOL, ALL)?;
        self.blocks.push(ALL);
        Ok(())
    }

    pub fn widen<H: Host>(
        &mut self,
        host: &mut H,
        program: H::Program,
        ports: RangeInclusive<u16>,
    ) -> Result<()> {
        if ports.contains(&0) || self.choices.iter().any(|port| ports.contains(port)) {
            return Err(Error::AddressInUse);
        }
        if !self.blocks.contains(&ALL) {
            let claimed = host.claim(program, PROTOCOL, ports.clone());
            claimed.map_err(|_| Error::Unclaimed)?;
            self.blocks.push(ports.clone());
        }
        self.choices.extend(ports);
        Ok(())
    }

    /// Sees that the port is claimed, until the next [`Ports::release_unused`] if nothing holds it.
    pub fn claim<H: Host>(
        &mut self,
        host: &mut H,
        program: H::Program,
        port: u16,
    ) -> weft_guest_driver::Result<()> {
        let in_block = self.blocks.iter().any(|block| block.contains(&port));
        if in_block || self.singles.contains_key(&port) {
            return Ok(());
        }
        if self.ephemeral.contains(&port) {
            host.claim(program, PROTOCOL, self.ephemeral.clone())?;
            self.blocks.push(self.ephemeral.clone());
        } else {
            host.claim(program, PROTOCOL, port..=port)?;
            self.singles.insert(port, 0);
            self.doubtful.push(port);
        }
        Ok(())
    }

    pub fn hold(&mut self, port: u16) {
        self.singles.entry(port).and_modify(|holders| *holders += 1);
    }

    pub fn let_go(&mut self, port: u16) {
        if let Some(holders) = self.singles.get_mut(&port) {
            *holders -= 1;
            self.doubtful.extend((*holders == 0).then_some(port));
        }
    }

    /// A port that the device does not take back stays claimed, which does no harm.
    pub fn release_unused<H: Host>(&mut self, host: &mut H, program: H::Program) {
        while let Some(port) = self.doubtful.pop() {
            if self.singles.get(&port) == Some(&0)
                && host.release(program, PROTOCOL, port..=port).is_ok()
            {
                self.singles.remove(&port);
            }
        }
    }

    pub fn claimed(&self) -> Vec<RangeInclusive<u16>> {
        let singles = self.singles.keys().map(|&port| port..=port);
        singles.chain(self.blocks.iter().cloned()).collect()
    }
}
