//! Answers ARP, neighbour discovery and ping for a tenant's addresses.

use weft_abi::{Counter, Counters};
use weft_runtime::Frame;

use super::{Link, Network};
use crate::discovery::{self, Message};
use crate::port::NetworkId;

impl Network {
    /// Deals with a frame if it is ARP or neighbour discovery, and says whether it was.
    #[inline(always)]
    pub fn answer_discovery(
        &mut self,
        link: &mut Link<'_>,
        frame: &Frame,
        counters: &mut Counters,
    ) -> bool {
        let (Some(message), Some(id)) = (Message::read(frame), self.id) else {
            return false;
        };
        self.hear(link, (id, message), counters);
        true
    }

    #[cold]
    fn hear(
        &mut self,
        link: &mut Link<'_>,
        (id, message): (NetworkId, Message),
        counters: &mut Counters,
    ) {
        let is_host = !message.sender.is_unspecified() && message.sender_mac[0] & 1 == 0;
        if is_host {
            self.neighbours
                .learn(message.sender, message.sender_mac, link.now);
            self.retry(link, counters);
        }
        // A function may have rewritten the question.
        if message.is_question && (self.owns(message.target) || self.is_extra(message.target)) {
            self.tell(link, id, message.answer(self.mac), message.sender_mac);
        }
    }

    /// Deals with a frame if it is the provider's business, and says whether it was. The answer to
    /// a ping is left in the outbox.
    pub fn answer(&mut self, link: &mut Link<'_>, frame: &Frame, counters: &mut Counters) -> bool {
        if self.answer_discovery(link, frame, counters) {
            return true;
        }
        let Some(ip) = frame
            .ip()
            .filter(|ip| discovery::is_ping(frame) && self.owns(ip.destination))
        else {
            return false;
        };
        link.fabric.refill();
        match link.fabric.outbox.take() {
            Some(buffer) => link
                .fabric
                .outbox
                .send(discovery::answer_ping(frame, ip, buffer)),
            None => counters.add(Counter::DropNoBuffer, 1),
        }
        true
    }
}
