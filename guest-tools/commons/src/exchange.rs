//! One process's ends of the queues, and how it sleeps on them.
//!
//! The host has one bell for a whole tenant. Sleepers wait on it exclusively, so it wakes just one
//! of them, who passes the call on to whoever it was meant for.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use weft_abi::queue::MAX_QUEUES;
use weft_guest_driver::sharing::Attachment;
use weft_guest_driver::{Receiver, Sender};
use weft_protos::tcp::Streams;

use crate::{AGENT, Commons, Held, Lock};

/// How long the agent waits for a lock that a program holds.
const PATIENCE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    pub const ALL: [Self; 2] = [Self::Tcp, Self::Udp];
}

#[inline(always)]
pub(crate) fn bits(mut mask: u64) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let bit = (mask != 0).then(|| mask.trailing_zeros())?;
        mask &= mask - 1;
        Some(bit)
    })
}

pub struct Exchange {
    pub commons: &'static Commons,
    pub device: &'static Attachment,
    pub streams: Streams<'static>,
    /// A forked child is nobody until it joins.
    pub member: Option<u32>,
    /// Sockets that this process should look at, and whether it should look at all of them.
    pub touched: Vec<u32>,
    pub has_missed_mail: bool,
    /// Members whose bells this process must ring.
    pub to_ring: Vec<u32>,
    /// One bit for each of its own inbound queues.
    own: u64,
    /// Ends of anybody's inbound queues, made as they are needed.
    pub(crate) receivers: Vec<Option<Receiver>>,
    senders: [Option<Sender>; 2],
    shared_senders: [Option<Sender>; 2],
}

impl Exchange {
    pub fn new(commons: &'static Commons, device: Attachment) -> Option<Self> {
        let device: &Attachment = Box::leak(Box::new(device));
        Some(Self {
            commons,
            device,
            streams: Streams::new(device.arena(), commons.settings().tcp_root)?,
            member: None,
            touched: Vec::new(),
            has_missed_mail: false,
            to_ring: Vec::new(),
            own: 0,
            receivers: (0..MAX_QUEUES).map(|_| None).collect(),
            senders: [None, None],
            shared_senders: [None, None],
        })
    }

    /// Forgets what belongs to the parent of a forked child.
    pub fn disown(&mut self) {
        (self.member, self.own, self.senders) = (None, 0, [None, None]);
        self.touched.clear();
        self.to_ring.clear();
    }

    pub fn own_inbound(&mut self, queue: u32) {
        self.commons.inbound[queue as usize]
            .owner
            .store(self.member.unwrap_or(AGENT), SeqCst);
        self.own |= 1 << queue;
    }

    /// Starts to use the queues that the agent has given this member, if it had any to give.
    pub fn take_queues(&mut self, protocol: Protocol) -> Option<()> {
        let queue = self.inbound_of(self.member?, protocol)?;
        let place = self.commons.members[self.member? as usize].senders.lock()[protocol as usize];
        self.senders[protocol as usize] = Some(self.device.sender(place).ok()?);
        self.own_inbound(queue);
        Some(())
    }

    pub(crate) fn inbound_of(&self, member: u32, protocol: Protocol) -> Option<u32> {
        let queues = &self.commons.members[member as usize].queues;
        queues[protocol as usize].load(Acquire).checked_sub(1)
    }

    /// The agent gives up on a lock that a stopped program holds. A program waits.
    #[inline(always)]
    pub fn hold<'a, T>(&self, lock: &'a Lock<T>) -> Option<Held<'a, T>> {
        match self.member {
            Some(AGENT) => lock.lock_within(PATIENCE),
            _ => Some(lock.lock()),
        }
    }

    /// Lends the process's own outbound queue, or else the shared one, which is then flushed.
    #[inline(always)]
    pub fn with_sender<T>(
        &mut self,
        protocol: Protocol,
        work: impl FnOnce(&mut Sender) -> T,
    ) -> Option<T> {
        let turn;
        let sender = match self.senders[protocol as usize] {
            Some(ref mut sender) => return Some(work(sender)),
            None => {
                turn = self.hold(&self.commons.shared_senders[protocol as usize])?;
                self.shared_sender(protocol)?
            }
        };
        let result = work(sender);
        drop(turn);
        sender.flush();
        Some(result)
    }

    #[cold]
    fn shared_sender(&mut self, protocol: Protocol) -> Option<&mut Sender> {
        let sender = &mut self.shared_senders[protocol as usize];
        match sender {
            Some(sender) => sender.catch_up(),
            None => {
                let place = self.commons.settings().shared_senders[protocol as usize];
                *sender = self.device.sender(place).ok();
            }
        }
        sender.as_mut()
    }

    /// Ends a batch. If this returns true the host sleeps, and the caller must kick it.
    #[inline]
    pub fn must_kick(&mut self) -> bool {
        let senders = self.senders.iter_mut().flatten();
        let must_kick = senders.fold(false, |must, sender| sender.must_kick() | must);
        if must_kick {
            self.commons.has_kicked.store(true, Relaxed);
        }
        must_kick
    }

    #[inline(always)]
    pub(crate) fn receiver(&mut self, queue: u32) -> Option<&mut Receiver> {
        if self.receivers[queue as usize].is_none() {
            let place = *self.hold(&self.commons.inbound[queue as usize].place)?;
            self.receivers[queue as usize] = self.device.receiver(place).ok();
        }
        self.receivers[queue as usize].as_mut()
    }

    /// Takes what has come for this process, into `touched`. Returns whether its queues were empty.
    #[inline]
    pub fn pump(&mut self) -> bool {
        let mut was_idle = true;
        for queue in bits(self.own) {
            was_idle &= self.drain(queue) == 0;
        }
        if let Some(member) = self.member {
            let member = &self.commons.members[member as usize];
            if member.has_mail() {
                self.has_missed_mail |= !member.collect(&mut self.touched);
                was_idle = false;
            }
        }
        was_idle
    }

    /// Asks to be rung. The process then pumps once more, and sleeps only if that finds nothing.
    pub fn arm(&mut self) {
        self.set_sleeps(true);
        self.commons.armed.fetch_or(self.own, SeqCst);
        fence(SeqCst);
    }

    pub fn disarm(&mut self) {
        self.commons.armed.fetch_and(!self.own, SeqCst);
        self.set_sleeps(false);
    }

    fn set_sleeps(&mut self, sleeps: bool) {
        for queue in bits(self.own) {
            if let Some(receiver) = self.receiver(queue) {
                receiver.arm(sleeps);
            }
        }
        if let Some(member) = self.member {
            let member = &self.commons.members[member as usize];
            member.sleeps.store(sleeps, Relaxed);
        }
    }

    /// Finds the other sleepers that the host has rung for. Every sleep must end with this.
    pub fn relay(&mut self) {
        for queue in bits(self.commons.armed.load(SeqCst) & !self.own) {
            let was_rung = self.receiver(queue).is_some_and(|end| !end.is_armed());
            if was_rung && self.commons.armed.fetch_and(!(1 << queue), SeqCst) >> queue & 1 == 1 {
                let owner = &self.commons.inbound[queue as usize].owner;
                self.to_ring.push(owner.load(SeqCst));
            }
        }
    }
}
