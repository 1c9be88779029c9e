//! The frames that wait for a worker's lanes.
//!
//! They share the worker's buffers. An inbox may grow only while several times its length is still
//! free, so the fullest are refused first and a quiet lane always finds room.

use weft_runtime::Frame;

/// The most frames that wait for one lane, from one side.
pub const QUOTA: usize = 512;
/// The frames that all of a worker's lanes share.
pub const SHARED: usize = 12 << 10;
/// What a lane may hold whatever the others do.
pub const RESERVED: usize = 8;

/// How many of an inbox's frames are fetched while the lane before it is visited.
const PREFETCHED: usize = 32;

/// Asks for the cache line that `place` starts in.
#[inline(always)]
#[allow(unsafe_code)]
pub fn prefetch_at(place: *const u8) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: it is only a hint.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(place.cast()) };
}

/// Which way a frame is going.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// From the switch, or a wire's first port.
    Outside = 0,
    /// From the guest, or a wire's second port.
    Inside = 1,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Outside, Self::Inside];

    #[inline(always)]
    pub fn other(self) -> Self {
        Self::BOTH[self as usize ^ 1]
    }
}

#[derive(Default)]
pub struct Inbox {
    sides: [Vec<Frame>; 2],
    /// Frames that were dropped since the lane last looked.
    pub over_quota: u64,
    is_awake: bool,
    /// Another lane of this worker is filling it.
    is_pressed: bool,
}

impl Inbox {
    pub fn with_room() -> Self {
        Self {
            sides: [(); 2].map(|()| Vec::with_capacity(QUOTA)),
            ..Self::default()
        }
    }

    #[inline(always)]
    pub fn len(&self, side: Side) -> usize {
        self.sides[side as usize].len()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.sides.iter().all(Vec::is_empty)
    }

    #[inline(always)]
    pub fn prefetch_list(&self) {
        self.sides[0]
            .iter()
            .step_by(4)
            .take(PREFETCHED / 4)
            .for_each(|frame| prefetch_at(std::ptr::from_ref(frame).cast()));
    }

    #[inline(always)]
    pub fn prefetch_frames(&self) {
        self.sides[0]
            .iter()
            .take(PREFETCHED)
            .for_each(|frame| prefetch_at(frame.bytes().as_ptr()));
    }

    fn total(&self) -> usize {
        self.sides.iter().map(Vec::len).sum()
    }

    pub fn into_sides(self) -> [Vec<Frame>; 2] {
        self.sides
    }
}

#[derive(Default)]
pub struct Inboxes {
    /// By the lanes' numbers, which are the same on every worker.
    all: Vec<Inbox>,
    /// The lanes that the worker looks at in every round.
    pub awake: Vec<usize>,
    /// The frames in the inboxes, and those that lanes keep elsewhere.
    held: usize,
}

impl std::ops::Index<usize> for Inboxes {
    type Output = Inbox;

    #[inline(always)]
    fn index(&self, lane: usize) -> &Inbox {
        &self.all[lane]
    }
}

impl Inboxes {
    /// How many more frames may join `len` that a lane already keeps in one place.
    #[inline(always)]
    pub fn room_after(&self, len: usize) -> usize {
        let free = SHARED.saturating_sub(self.held);
        (free / 4).clamp(RESERVED, QUOTA).saturating_sub(len)
    }

    /// Counts frames that a lane keeps outside its inbox.
    #[inline(always)]
    pub fn recount(&mut self, before: usize, after: usize) {
        self.held = self.held + after - before;
    }

    #[inline(always)]
    pub fn wake(&mut self, lane: usize) {
        if let Some(inbox) = self.all.get_mut(lane).filter(|inbox| !inbox.is_awake) {
            inbox.is_awake = true;
            self.awake.push(lane);
        }
    }

    #[inline(always)]
    pub fn is_awake(&self, lane: usize) -> bool {
        self.all[lane].is_awake
    }

    /// The caller takes the lane out of `awake`.
    #[inline(always)]
    pub fn rest(&mut self, lane: usize) {
        self.all[lane].is_awake = false;
    }

    /// Notes that a lane of this worker has sent to this one.
    #[inline(always)]
    pub fn press(&mut self, lane: usize) {
        let inbox = &mut self.all[lane];
        inbox.is_pressed = inbox.len(Side::Outside) >= QUOTA / 4;
    }

    #[inline(always)]
    pub fn take_pressure(&mut self, lane: usize) -> bool {
        std::mem::take(&mut self.all[lane].is_pressed)
    }

    /// Hands the frame back, counted, if there is no room.
    #[inline(always)]
    pub fn push(&mut self, lane: usize, side: Side, frame: Frame) -> Result<(), Frame> {
        let len = self.all[lane].len(side);
        if len >= RESERVED && self.room_after(len) == 0 {
            self.all[lane].over_quota += 1;
            return Err(frame);
        }
        self.all[lane].sides[side as usize].push(frame);
        self.held += 1;
        self.wake(lane);
        Ok(())
    }

    /// Takes the first `most` of `frames`, which must have an inbox's capacity. Those that found no
    /// room stay there, counted, and their number is returned.
    #[inline(always)]
    pub fn push_first(
        &mut self,
        lane: usize,
        side: Side,
        frames: &mut Vec<Frame>,
        most: usize,
    ) -> usize {
        let count = self.room_after(self.all[lane].len(side)).min(most);
        let inbox = &mut self.all[lane];
        match &mut inbox.sides[side as usize] {
            waiting if waiting.is_empty() && count == frames.len() => {
                std::mem::swap(waiting, frames)
            }
            waiting => waiting.extend(frames.drain(..count)),
        }
        inbox.over_quota += (most - count) as u64;
        self.held += count;
        self.wake(lane);
        most - count
    }

    /// Adds the oldest frames to `frames`, which must have an inbox's capacity.
    #[inline(always)]
    pub fn take(&mut self, lane: usize, side: Side, most: usize, frames: &mut Vec<Frame>) {
        let waiting = &mut self.all[lane].sides[side as usize];
        let count = waiting.len().min(most).min(QUOTA - frames.len());
        match frames.is_empty() && count == waiting.len() {
            true => std::mem::swap(waiting, frames),
            false => frames.extend(waiting.drain(..count)),
        }
        self.held -= count;
    }

    #[inline(always)]
    pub fn take_over_quota(&mut self, lane: usize) -> u64 {
        std::mem::take(&mut self.all[lane].over_quota)
    }

    /// Gives a lane this inbox, and returns the one that it had.
    pub fn replace(&mut self, lane: usize, mut inbox: Inbox) -> Inbox {
        if self.all.len() <= lane {
            self.all.resize_with(lane + 1, Inbox::default);
            // A lane that has rested can be listed once more before the round ends.
            self.awake.reserve(2 * self.all.len());
        }
        inbox.is_awake = self.all[lane].is_awake;
        self.recount(self.all[lane].total(), inbox.total());
        std::mem::replace(&mut self.all[lane], inbox)
    }
}
