//! Events, and accepting: how any process learns what to do next.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};

use super::layout::{self, Backlog, Common, Control, MAX_BACKLOG, MAX_LISTENERS, Notice};
use super::record::{Record, field};
use super::{Connection, Error, Event, Listener, Result, Streams};
use crate::host::Inbound;

impl<'a> Streams<'a> {
    /// Hands up to `most` events to `visit`, and returns how many. Call it until that is fewer
    /// than `most` before sleeping on `receiver`.
    ///
    /// None is ever lost: if the queue has overflowed, everything that it adopted gets one.
    #[inline(always)]
    pub fn events(
        &self,
        receiver: &mut impl Inbound,
        most: usize,
        mut visit: impl FnMut(Event),
    ) -> usize {
        let count = receiver.receive(most, |entry| {
            let Notice { index, generation } = entry.read(0).unwrap_or_default();
            visit(match index.checked_sub(layout::LISTENER) {
                Some(index) => Event::Listener(Listener { index, generation }),
                None => Event::Connection(Connection { index, generation }),
            });
        });
        if count > 0 {
            // A handler that found the queue full sees this room, or its mark is seen here.
            std::sync::atomic::fence(SeqCst);
        }
        let queue = receiver.index();
        match count < most && self.must_scan(queue) {
            true => count + self.scan(queue, most - count, &mut visit),
            false => count,
        }
    }

    /// True if [`Streams::events`] has events for this inbound queue even though it is empty.
    #[inline(always)]
    fn must_scan(&self, queue: u32) -> bool {
        let overflowed = field!(self.common, Common.overflowed).word(queue);
        let unscanned = field!(self.common, Common.unscanned).word(queue);
        overflowed.load(Acquire) | unscanned.load(Relaxed) != 0
    }

    #[cold]
    fn scan(&self, queue: u32, most: usize, visit: &mut dyn FnMut(Event)) -> usize {
        let unscanned = field!(self.common, Common.unscanned).word(queue);
        let overflowed = field!(self.common, Common.overflowed).word(queue);
        let (mut left, mut count) = (unscanned.load(Relaxed), 0);
        while count < most {
            // A scan is finished before another starts, so that the last in line have their turn.
            if left == 0 && overflowed.swap(0, SeqCst) != 0 {
                left = field!(self.common, Common.first_unused).load(Acquire) + MAX_LISTENERS;
            }
            let Some(next) = left.checked_sub(1) else {
                break;
            };
            left = next;
            if let Some(event) = self.adopted_by(queue, next) {
                visit(event);
                count += 1;
            }
        }
        unscanned.store(left, Relaxed);
        count
    }

    /// `place` counts the listeners, and then the connections. The slow path has them all.
    fn adopted_by(&self, queue: u32, place: u32) -> Option<Event> {
        let Some(index) = place.checked_sub(MAX_LISTENERS) else {
            let backlog = Record::<Backlog>::element(self.listeners, place)?.read();
            let listener = Listener {
                index: place,
                generation: backlog.generation,
            };
            return (backlog.watchers >> queue & 1 == 1).then_some(Event::Listener(listener));
        };
        let block = Record::<Control>::element(self.connections, index)?;
        let generation = field!(block, Control.generation).load(Acquire);
        let connection = Connection { index, generation };
        let is_adopted = match queue == field!(self.common, Common.notices).load(Relaxed) {
            true => field!(block, Control.state).load(Acquire) != layout::FREE,
            false => self.adopter(connection) == Ok(Some(queue)),
        };
        is_adopted.then_some(Event::Connection(connection))
    }

    #[inline(always)]
    pub(super) fn backlog(&self, listener: Listener) -> Result<Record<'a, Backlog>> {
        let is_open = |backlog: &Record<'_, Backlog>| {
            let generation = field!(backlog, Backlog.generation).load(Acquire);
            generation == listener.generation && generation % 2 == 1
        };
        let backlog = Record::element(self.listeners, listener.index);
        backlog.filter(is_open).ok_or(Error::Closed)
    }

    /// Says whether the inbound queue with this index gets an event for each new connection.
    /// Any number may. Connections that already wait cause none.
    pub fn watch(&self, listener: Listener, queue: u32, watches: bool) -> Result<()> {
        let watchers = field!(self.backlog(listener)?, Backlog.watchers);
        match watches {
            true => watchers.fetch_or(1 << (queue % 64), SeqCst),
            false => watchers.fetch_and(!(1 << (queue % 64)), SeqCst),
        };
        Ok(())
    }

    /// How many connections wait to be accepted.
    #[inline(always)]
    pub fn waiting(&self, listener: Listener) -> Result<usize> {
        let backlog = self.backlog(listener)?;
        let head = field!(backlog, Backlog.head).load(Acquire);
        Ok(field!(backlog, Backlog.tail)
            .load(SeqCst)
            .wrapping_sub(head) as usize)
    }

    /// Takes the connection that has waited longest. Any number of processes may call this at
    /// once. The connection has no events until it is adopted.
    pub fn accept(&self, listener: Listener) -> Result<Connection> {
        loop {
            let backlog = self.backlog(listener)?;
            let head = field!(backlog, Backlog.head);
            let place = head.load(Acquire);
            if place == field!(backlog, Backlog.tail).load(SeqCst) {
                return Err(Error::WouldBlock);
            }
            let ring = (self.pool).bytes(field!(backlog, Backlog.page).load(Relaxed) as u16);
            let bits = ring.read((place % MAX_BACKLOG) as usize * size_of::<Notice>());
            // The slot may have gone to another listener since it was looked up.
            self.backlog(listener)?;
            if (head.compare_exchange(place, place.wrapping_add(1), AcqRel, Relaxed)).is_ok() {
                return bits.map(Connection::from_bits).ok_or(Error::Closed);
            }
        }
    }
}
