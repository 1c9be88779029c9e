//! The guest's ends of a connection's two byte streams. `handlers/stream.h` has the other ends.
//!
//! The producer takes pages and the consumer gives them back, the last one too once it has read
//! everything. So an idle stream holds none, and a message lands in a page that is still warm.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use weft_guest_driver::Shared;

use super::layout::{
    OWN_BYTES, OWN_PAGE, OWN_START, PAGE_SIZE, Ranges, STREAM_EMPTY, STREAM_HELD, STREAM_PAGES,
    STREAM_PINNED, Stream,
};
use super::pool::{Need, Pool};
use super::record::{Record, field};

/// Where a stream's own page ends within it.
const OWN_END: u32 = offset_of!(Stream, ranges.count) as u32;

#[inline(always)]
fn tail_word(position: u32, state: u32) -> u64 {
    u64::from(state) << 32 | u64::from(position)
}

impl Stream {
    /// `place` is where it will be in the arena.
    pub(super) fn starting_at(position: u32, limit: u32, place: u32) -> Self {
        Self {
            ranges: Ranges {
                own_page: (place + OWN_END).wrapping_sub(PAGE_SIZE),
                ..Ranges::default()
            },
            tail: tail_word(position, STREAM_EMPTY),
            head: position,
            origin: position,
            limit,
            ..Self::default()
        }
    }
}

impl<'a> Record<'a, Stream> {
    #[inline(always)]
    pub fn head(self) -> u32 {
        field!(self, Stream.head).load(Acquire)
    }

    #[inline(always)]
    pub fn tail(self) -> u32 {
        field!(self, Stream.tail).load(Acquire) as u32
    }

    #[inline(always)]
    pub fn limit(self) -> u32 {
        field!(self, Stream.limit).load(Relaxed)
    }

    #[inline(always)]
    pub fn length(self) -> u32 {
        let head = self.head();
        self.tail().wrapping_sub(head)
    }

    /// As in Linux, a writer is woken once a third of the buffer is free.
    #[inline(always)]
    pub fn has_room(self) -> bool {
        self.length() <= self.limit() - self.limit() / 3
    }

    /// The table entry for a position, and the offset within its page.
    #[inline(always)]
    fn locate(self, position: u32) -> (u32, u32) {
        let distance = position.wrapping_sub(field!(self, Stream.origin).load(Relaxed));
        (distance / PAGE_SIZE, distance % PAGE_SIZE)
    }

    /// The next bytes from `position` on that lie in one page, up to `most`.
    #[inline(always)]
    fn piece(self, pool: &Pool<'a>, position: u32, most: u32) -> (Shared<'a>, u32) {
        let (entry, offset) = self.locate(position);
        let length = most.min(PAGE_SIZE - offset);
        let (bytes, offset) = match field!(self, Stream.pages).get(entry) {
            page if u32::from(page) != OWN_PAGE => (pool.bytes(page), offset),
            _ => (self.bytes(), (OWN_END + offset).wrapping_sub(PAGE_SIZE)),
        };
        let piece = bytes.range(offset as usize, length as usize);
        (piece.unwrap_or_default(), length)
    }

    /// A page for `length` bytes at `position`. Its own is for a few, or if the pool has none.
    #[inline(always)]
    fn find_page(
        self,
        position: u32,
        length: u32,
        take: impl FnOnce(Need) -> Option<u16>,
    ) -> Option<u16> {
        let held = position.wrapping_sub(self.head());
        let ranges = field!(self, Stream.ranges);
        let is_empty = held == 0 && field!(ranges, Ranges.count).load(Acquire) == 0;
        let page = match held {
            _ if is_empty && length <= OWN_BYTES => None,
            ..=OWN_BYTES => take(Need::First),
            _ => take(Need::Further),
        };
        if page.is_some() || !is_empty {
            return page;
        }
        let (origin, (_, offset)) = (field!(self, Stream.origin), self.locate(position));
        let shift = offset.wrapping_sub(OWN_START);
        origin.store(origin.load(Relaxed).wrapping_add(shift), Release);
        Some(OWN_PAGE as u16)
    }

    /// Keeps the consumer from taking the last page, and returns the tail.
    #[inline(always)]
    fn pin(self) -> u32 {
        let word = field!(self, Stream.tail);
        let mut old = word.load(Acquire);
        let (tail, pinned) = (old as u32, tail_word(old as u32, STREAM_PINNED));
        if old == tail_word(tail, STREAM_HELD) {
            let outcome = word.compare_exchange(old, pinned, AcqRel, Acquire);
            old = outcome.unwrap_or_else(|emptied| emptied);
        }
        if old == tail_word(tail, STREAM_EMPTY) {
            field!(self, Stream.pages).set(self.locate(tail).0, 0);
            field!(self, Stream.origin).store(tail, Release);
            word.store(pinned, Release);
        }
        tail
    }

    /// Appends up to `most` bytes, a piece at a time, until `fill` leaves a piece short or `take`
    /// has no page. Returns how many, and whether pages ran out.
    #[inline(always)]
    pub fn produce(
        self,
        pool: &Pool<'a>,
        most: u32,
        mut take: impl FnMut(Need) -> Option<u16>,
        mut fill: impl FnMut(Shared<'_>) -> usize,
    ) -> (u32, bool) {
        let (start, pages) = (self.pin(), field!(self, Stream.pages));
        let (mut done, mut is_starved) = (0, false);
        while done < most {
            let position = start.wrapping_add(done);
            let (entry, _) = self.locate(position);
            if pages.get(entry) == 0 {
                let Some(page) = self.find_page(position, most, &mut take) else {
                    is_starved = true;
                    break;
                };
                pages.set(entry, page);
            }
            let (piece, length) = self.piece(pool, position, most - done);
            let filled = fill(piece).min(length as usize) as u32;
            done += filled;
            if filled < length {
                break;
            }
        }
        let word = tail_word(start.wrapping_add(done), STREAM_HELD);
        field!(self, Stream.tail).store(word, Release);
        (done, is_starved)
    }

    /// Shows `visit` the `length` bytes from `start` on, a piece at a time. They must be there.
    #[inline(always)]
    pub fn show(self, pool: &Pool<'a>, start: u32, length: u32, mut visit: impl FnMut(Shared<'_>)) {
        let mut done = 0;
        while done < length {
            let (piece, step) = self.piece(pool, start.wrapping_add(done), length - done);
            visit(piece);
            done += step;
        }
    }

    /// Drops the first `length` bytes, which must be there, and gives up the pages that they leave.
    #[inline(always)]
    pub fn consume(self, length: u32, mut give: impl FnMut(u16)) {
        let (pages, mut head) = (field!(self, Stream.pages), self.head());
        let end = head.wrapping_add(length);
        while head != end {
            let (entry, offset) = self.locate(head);
            let step = end.wrapping_sub(head).min(PAGE_SIZE - offset);
            head = head.wrapping_add(step);
            field!(self, Stream.head).store(head, Release);
            if offset + step == PAGE_SIZE {
                let page = pages.get(entry);
                pages.set(entry, 0);
                give(page);
            }
        }
        let (word, drained) = (field!(self, Stream.tail), tail_word(end, STREAM_HELD));
        if word.load(Acquire) == drained {
            let (page, empty) = (pages.get(self.locate(end).0), tail_word(end, STREAM_EMPTY));
            if (word.compare_exchange(drained, empty, AcqRel, Relaxed)).is_ok() {
                give(page);
            }
        }
    }

    /// Gives up every page of a stream that neither side will use again.
    pub fn discard(self, pool: &Pool<'_>) {
        let word = field!(self, Stream.tail);
        if word.swap(tail_word(self.head(), STREAM_EMPTY), AcqRel) >> 32 != u64::from(STREAM_EMPTY)
        {
            let pages = (0..STREAM_PAGES).map(|entry| field!(self, Stream.pages).get(entry));
            pages.for_each(|page| pool.give_shared(page));
        }
    }
}
