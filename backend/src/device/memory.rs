//! A guest's memory, and the arena that it registers in it.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use nix::sys::eventfd::EventFd;
use nix::sys::statfs::{HUGETLBFS_MAGIC, TMPFS_MAGIC, fstatfs};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};
use weft_abi::control::{MAX_PIECES, Piece};
use weft_abi::queue::LANE_PAGE;
use weft_dataplane::{Memory, Part};

use super::bus::{MAX_REGIONS, Watch};
use crate::host::Tenant;

const PAGE: u64 = 4096;
/// All guests share one address space.
const MAX_GUEST_MEMORY: u64 = 2 << 40;

/// The hypervisor's memory table.
pub struct Table {
    _watches: Vec<Watch>,
    pub memory: Arc<GuestMemoryMmap>,
    alarm: Arc<EventFd>,
}

pub struct Arena {
    pub memory: Memory,
    pieces: Vec<Piece>,
    /// Each piece's device, inode and offset.
    origins: Vec<[u64; 3]>,
}

impl Table {
    /// `alarm` is signalled on a bus error.
    pub fn new(
        memory: Arc<GuestMemoryMmap>,
        alarm: &Arc<EventFd>,
        tenant: &Tenant,
    ) -> io::Result<Self> {
        if memory.num_regions() > MAX_REGIONS {
            return Err(io::Error::other(format!(
                "the guest has more than {MAX_REGIONS} memory regions"
            )));
        }
        if memory.iter().map(|region| region.len()).sum::<u64>() > MAX_GUEST_MEMORY {
            return Err(io::Error::other("the guest has more than 2 TiB of memory"));
        }
        let mut watches = Vec::new();
        for region in memory.iter() {
            watches.push(Watch::new(
                region.as_ptr().addr(),
                region.len() as usize,
                alarm,
            ));
            if let Some(keys) = &tenant.keys {
                // SAFETY: the region is one mapping, and workers reach the guest through its arena.
                unsafe { keys.hide_from_workers(region.as_ptr(), region.len() as usize) }?;
            }
        }
        Ok(Self {
            _watches: watches,
            memory,
            alarm: alarm.clone(),
        })
    }

    fn locate(&self, piece: &Piece) -> Option<(Part<'_>, [u64; 3])> {
        let region = self.memory.find_region(GuestAddress(piece.address))?;
        let (within, file) = (piece.address - region.start_addr().0, region.file_offset()?);
        let (offset, facts) = (
            file.start().checked_add(within)?,
            file.file().metadata().ok()?,
        );
        let part = Part {
            file: file.file().as_fd(),
            offset,
            length: piece.length as usize,
        };
        (piece.length <= region.len() - within)
            .then_some((part, [facts.dev(), facts.ino(), offset]))
    }

    /// The error says what is wrong with the pieces.
    pub fn map_arena(&self, pieces: Vec<Piece>, tenant: &Tenant) -> Result<Arena, String> {
        if !(1..=MAX_PIECES).contains(&pieces.len()) {
            return Err(format!(
                "the arena has {} pieces: use 1 to {MAX_PIECES}, by backing it with hugepages",
                pieces.len()
            ));
        }
        let locate = |piece: &Piece| {
            let Piece { address, length } = *piece;
            if length == 0 || !(address | length).is_multiple_of(PAGE) {
                return Err(format!(
                    "the arena's piece of {length} bytes at {address:#x} is not whole pages: \
                     align it to {PAGE}"
                ));
            }
            self.locate(piece).ok_or_else(|| {
                format!(
                    "the arena's piece of {length} bytes at {address:#x} is outside guest memory: \
                     give guest-physical addresses, each piece within one region"
                )
            })
        };
        let (parts, origins): (Vec<_>, Vec<_>) =
            pieces.iter().map(locate).collect::<Result<_, _>>()?;
        // A worker would wait for a disk, or for ever for a file system that the tenant serves.
        let is_ram = |part: &Part<'_>| {
            fstatfs(part.file).is_ok_and(|facts| {
                [TMPFS_MAGIC, HUGETLBFS_MAGIC].contains(&facts.filesystem_type())
            })
        };
        if !parts.iter().all(is_ram) {
            return Err(
                "the guest's memory is not in RAM: back it with a memfd, tmpfs or hugetlbfs".into(),
            );
        }
        let total = parts
            .iter()
            .fold(0_usize, |total, part| total.saturating_add(part.length));
        let (least, most) = (
            tenant.config.lanes * LANE_PAGE,
            tenant.config.max_arena_mib << 20,
        );
        if !(least..=most).contains(&total) {
            return Err(format!(
                "the arena has {total} bytes: use {least} to {most}, or ask the operator for a \
                 higher `max_arena_mib`"
            ));
        }
        let memory = tenant.window.map(&parts, |start, length| {
            Watch::new(start, length, &self.alarm)
        });
        let memory = memory.map_err(|error| {
            format!(
                "the arena cannot be mapped ({error}): if the host backs this guest with \
                 hugepages, align each piece to one"
            )
        })?;
        Ok(Arena {
            memory,
            pieces,
            origins,
        })
    }

    /// False if any of the arena's memory has been unplugged or replaced.
    pub fn still_holds(&self, arena: &Arena) -> bool {
        arena
            .pieces
            .iter()
            .zip(&arena.origins)
            .all(|(piece, origin)| self.locate(piece).is_some_and(|found| found.1 == *origin))
    }
}
