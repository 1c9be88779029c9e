//! Guest memory that stays where it is: hugepages, and their physical addresses.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use memmap2::{MmapOptions, MmapRaw};
use weft_abi::control::Piece;

use super::Pages;
use crate::{Error, Result};

const HUGEPAGE: usize = 2 << 20;
const PAGE: usize = 4096;
const POOL: &str = "/sys/kernel/mm/hugepages/hugepages-2048kB";
/// The bits of a pagemap entry that hold the page's frame number.
const FRAME: u64 = (1 << 55) - 1;

fn reserve(more: usize) -> Option<()> {
    let count = |name| {
        fs::read_to_string(format!("{POOL}/{name}"))
            .ok()?
            .trim()
            .parse::<usize>()
            .ok()
    };
    let missing = more.saturating_sub(count("free_hugepages")?);
    fs::write(
        format!("{POOL}/nr_hugepages"),
        (count("nr_hugepages")? + missing).to_string(),
    )
    .ok()
}

/// `size` is whole hugepages. They are reserved if too few are free.
pub fn allocate(size: usize) -> Result<Pages> {
    let count = size / HUGEPAGE;
    let map = || {
        MmapOptions::new()
            .len(size)
            .huge(Some(HUGEPAGE.ilog2() as u8))
            .populate()
            .map_anon()
            .ok()
    };
    let map = map().or_else(|| reserve(count).and_then(|()| map()));
    let map = MmapRaw::from(map.ok_or_else(|| {
        Error::Unavailable(format!(
            "the driver needs {count} free 2 MiB hugepages: load the kernel module `weft`, which \
             needs none, or boot the guest with `hugepages={count}`"
        ))
    })?);
    // After a fork, the first write would move a page.
    map.advise(memmap2::Advice::DontFork)?;
    let (pagemap, mut pieces) = (File::open("/proc/self/pagemap")?, Vec::<Piece>::new());
    for page in 0..count {
        let mut entry = [0; 8];
        pagemap.read_exact_at(
            &mut entry,
            ((map.as_ptr().addr() + page * HUGEPAGE) / PAGE * 8) as u64,
        )?;
        match (u64::from_le_bytes(entry) & FRAME) * PAGE as u64 {
            0 => {
                return Err(Error::Unavailable(
                    "physical addresses are hidden from this process: run it as root".into(),
                ));
            }
            address => pieces.push(Piece {
                address,
                length: HUGEPAGE as u64,
            }),
        }
    }
    Ok(Pages { map, pieces })
}
