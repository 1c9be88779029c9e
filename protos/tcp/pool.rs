//! The pages that all streams share. `handlers/pool.h` is the handlers' half.
//!
//! A process that dies in here can lose a page, but never hands one out twice.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use weft_guest_driver::Shared;

use super::layout::{Cache, Common, OWN_PAGE, PAGE_SIZE, PAGE_STRIDE};
use super::record::{Record, field};

/// How much a stream needs a page. The last pages go to those that hold none, so that full
/// buffers cannot stop every other connection.
#[derive(Clone, Copy)]
pub enum Need {
    First,
    Further,
}

#[derive(Clone, Copy, Debug)]
pub struct Pool<'a> {
    /// From where page 0 would be.
    pages: Shared<'a>,
    free: &'a AtomicU64,
    count: u32,
    cache_limit: u32,
}

/// The free list's word, after a change.
fn changed(old: u64, first: u16, length: u16) -> u64 {
    (old >> 32).wrapping_add(1) << 32 | u64::from(length) << 16 | u64::from(first)
}

/// Page 0 is no page.
#[inline(always)]
fn is_pooled(page: u16) -> bool {
    page != 0 && u32::from(page) != OWN_PAGE
}

impl<'a> Pool<'a> {
    #[inline(always)]
    pub fn new(arena: Shared<'a>, common: Record<'a, Common>) -> Option<Self> {
        Some(Self {
            pages: arena.skip(field!(common, Common.pool).load(Relaxed) as usize)?,
            free: field!(common, Common.free),
            count: field!(common, Common.page_count).load(Relaxed),
            cache_limit: field!(common, Common.cache_limit).load(Relaxed),
        })
    }

    #[inline(always)]
    pub fn bytes(&self, page: u16) -> Shared<'a> {
        let at = usize::from(page) * PAGE_STRIDE as usize;
        self.pages.range(at, PAGE_SIZE as usize).unwrap_or_default()
    }

    fn link(&self, page: u16) -> Option<&'a AtomicU32> {
        let at = usize::from(page) * PAGE_STRIDE as usize;
        self.pages.word32(at.checked_sub(4)?)
    }

    /// The pages on the shared list.
    #[inline(always)]
    pub fn spare(&self) -> u32 {
        u32::from((self.free.load(Relaxed) >> 16) as u16)
    }

    pub fn take_shared(&self, need: Need) -> Option<u16> {
        let floor = match need {
            Need::First => self.count / 16,
            Need::Further => self.count / 4,
        };
        let without_first = |old: u64| {
            let length = (old >> 16) as u16;
            let next = self.link(old as u16)?.load(Relaxed) as u16;
            (u32::from(length) > floor).then(|| changed(old, next, length - 1))
        };
        let old = self.free.fetch_update(AcqRel, Acquire, without_first);
        old.ok().map(|old| old as u16)
    }

    pub fn give_shared(&self, page: u16) {
        if !is_pooled(page) {
            return;
        }
        let _ = self.free.fetch_update(Release, Relaxed, |old| {
            self.link(page)?.store(u32::from(old as u16), Relaxed);
            Some(changed(old, page, ((old >> 16) as u16).wrapping_add(1)))
        });
    }

    #[inline(always)]
    pub fn take(&self, cache: Record<'_, Cache>, need: Need) -> Option<u16> {
        let count = field!(cache, Cache.count);
        let Some(last) = count.load(Relaxed).checked_sub(1) else {
            return self.take_shared(need);
        };
        count.store(last, Relaxed);
        Some(field!(cache, Cache.pages).get(last))
    }

    #[inline(always)]
    pub fn give(&self, cache: Record<'_, Cache>, page: u16) {
        if !is_pooled(page) {
            return;
        }
        let count = field!(cache, Cache.count);
        let held = count.load(Relaxed);
        // Through the cache, pages that were kept back for receiving would go to sending.
        if held >= self.cache_limit || self.spare() < self.count / 4 {
            return self.give_shared(page);
        }
        field!(cache, Cache.pages).set(held, page);
        count.store(held + 1, Release);
    }
}
