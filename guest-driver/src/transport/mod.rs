//! The two ways to reach the device.
#![allow(unsafe_code)]

mod hugepages;
pub mod pci;
pub mod process;

use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::time::Duration;

use memmap2::MmapRaw;
use nix::sys::epoll::{Epoll, EpollEvent, EpollTimeout};
use weft_abi::control::Piece;
use weft_runtime::Shared;

use crate::Result;
use crate::sharing::Descriptors;

/// The driver's memory: the virtqueues, then the arena.
pub struct Pages {
    pub map: MmapRaw,
    /// Where it lies in guest-physical memory, in order. The virtqueues are the first piece.
    pub pieces: Vec<Piece>,
}

impl Pages {
    #[inline(always)]
    pub fn bytes(&self) -> Shared<'_> {
        // SAFETY: the mapping lives as long as `self`, and is never borrowed.
        NonNull::new(self.map.as_mut_ptr()).map_or(Shared::default(), |start| unsafe {
            Shared::from_raw(start, self.map.len())
        })
    }
}

pub trait Transport: Send + Sync {
    /// Hands the virtqueues to the device.
    fn start(&self, pages: &Pages) -> Result<()>;
    fn kick(&self, ring: usize);
    /// Returns when the device may have signalled, or after `most`.
    fn sleep(&self, pages: &Pages, most: Duration);
    /// What to check if the device stays silent.
    fn advice(&self) -> String;
    /// Returns once the device will not touch the memory again, if that matters.
    fn stop(&self);
    /// What another process needs to use the arena and its queues.
    fn share(&self) -> Result<Descriptors<BorrowedFd<'_>>> {
        Err(crate::Error::Unavailable(
            "a device that is driven from userspace cannot be shared between processes: load the \
             weft kernel module"
                .into(),
        ))
    }
}

/// Waits in whole milliseconds, and returns the events' data.
fn wait(epoll: &Epoll, most: Duration) -> impl Iterator<Item = u64> + use<> {
    let mut events = [EpollEvent::empty(); 2];
    let timeout = EpollTimeout::from(most.as_micros().div_ceil(1000).min(u16::MAX.into()) as u16);
    let count = epoll.wait(&mut events, timeout).unwrap_or(0);
    events.into_iter().take(count).map(|event| event.data())
}

fn borrow(eventfd: &vmm_sys_util::eventfd::EventFd) -> BorrowedFd<'_> {
    // SAFETY: an `EventFd` owns its descriptor.
    unsafe { BorrowedFd::borrow_raw(eventfd.as_raw_fd()) }
}
