//! Compiled code, the memory that it works on, and the two together on a lane.
#![allow(unsafe_code)]

use std::any::Any;
use std::io;
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use memmap2::MmapMut;
use weft_abi::map::{ALIGN, MapKind, MapShape};
use weft_runtime::{EntryPoints, Lane, Outbox, Shared, Slot, TimerCell, Timers, Work};

type Owner = Arc<dyn Any + Send + Sync>;

/// Bytes that stay mapped for as long as this value, or a clone of it, lives.
#[derive(Clone)]
pub struct Memory {
    bytes: Shared<'static>,
    _owner: Owner,
}

impl Memory {
    /// # Safety
    /// The bytes stay mapped and writable until `owner` is dropped, and nothing borrows them.
    pub unsafe fn new(start: NonNull<u8>, length: usize, owner: Owner) -> Self {
        // SAFETY: the caller's promise. The lifetime is cut back wherever the bytes are handed out.
        let bytes = unsafe { Shared::from_raw(start, length) };
        Self {
            bytes,
            _owner: owner,
        }
    }

    /// Zeroed memory that no guest can reach.
    pub fn private(length: usize) -> io::Result<Self> {
        let mut pages = MmapMut::map_anon(length)?;
        // Faults are taken now, and not on a worker. An old kernel takes them later.
        let _ = pages.advise(memmap2::Advice::HugePage);
        let _ = pages.advise(memmap2::Advice::PopulateWrite);
        // SAFETY: the pages are the owner, and are never borrowed again.
        Ok(unsafe {
            Self::new(
                NonNull::from(&mut pages[..]).cast(),
                length,
                Arc::new(pages),
            )
        })
    }

    pub fn bytes(&self) -> Shared<'_> {
        self.bytes
    }

    pub fn range(&self, offset: usize, length: usize) -> Option<Self> {
        Some(Self {
            bytes: self.bytes.range(offset, length)?,
            _owner: self._owner.clone(),
        })
    }

    /// # Safety
    /// The result is not used once this memory and its clones are gone.
    pub(crate) unsafe fn unbounded(&self) -> Shared<'static> {
        self.bytes
    }
}

/// A program's machine code.
pub struct Code {
    first: (EntryPoints, Owner),
    better: OnceLock<(EntryPoints, Owner)>,
    shapes: Vec<MapShape>,
    is_function: bool,
}

impl Code {
    /// # Safety
    /// The entry points are valid until `owner` is dropped, and were compiled for these maps.
    pub unsafe fn new(
        entry_points: EntryPoints,
        owner: Owner,
        shapes: Vec<MapShape>,
        is_function: bool,
    ) -> Self {
        Self {
            first: (entry_points, owner),
            better: OnceLock::new(),
            shapes,
            is_function,
        }
    }

    /// Has every lane that runs this code use another image of it, from its next burst on.
    ///
    /// # Safety
    /// As for [`Code::new`].
    pub unsafe fn improve(&self, entry_points: EntryPoints, owner: Owner) {
        let _ = self.better.set((entry_points, owner));
    }

    pub fn is_improved(&self) -> bool {
        self.better.get().is_some()
    }
}

/// Code with its maps, on one lane.
pub(crate) struct Attached {
    /// Points into `maps` and `cells`.
    pub slot: Slot<'static>,
    code: Arc<Code>,
    cells: Vec<TimerCell>,
    /// The address of the timers' deadlines, if there are any.
    deadlines: Option<usize>,
    _maps: Vec<Memory>,
}

impl Attached {
    /// `maps` holds every lane's copy of each map. Nothing if one is too small or misaligned.
    pub fn new(code: &Arc<Code>, maps: &[Memory], lane: usize) -> Option<Box<Self>> {
        (maps.len() == code.shapes.len()).then_some(())?;
        let mut new = Box::new(Self {
            slot: Slot::default(),
            code: code.clone(),
            cells: Vec::new(),
            deadlines: None,
            _maps: maps.to_vec(),
        });
        for (index, (shape, memory)) in code
            .shapes
            .iter()
            .zip(maps)
            .enumerate()
            .filter(|(_, (shape, _))| shape.copies(1) > 0)
        {
            let (size, copy) = (
                shape.bytes() as usize,
                if shape.is_per_lane() { lane } else { 0 },
            );
            let bytes = memory.bytes.range(copy * size, size)?;
            bytes
                .start()
                .addr()
                .get()
                .is_multiple_of(ALIGN as usize)
                .then_some(())?;
            *new.slot.maps.get_mut(index)? = bytes;
            if shape.kind() == Some(MapKind::Timers) {
                new.cells = vec![TimerCell::default(); shape.max_entries as usize];
                new.deadlines = Some(bytes.start().addr().get());
                // SAFETY: the cells stay where they are, untouched, for as long as the timers.
                new.slot.timers =
                    Timers::resume(bytes, unsafe { NonNull::from(&mut new.cells[..]).as_mut() });
            }
        }
        Some(new)
    }

    pub fn is_function(&self) -> bool {
        self.code.is_function
    }

    /// Takes over from the program that this one replaces, which ran until now.
    pub fn succeed(&mut self, old: &mut Self) {
        self.slot.deferred = old.slot.deferred;
        if self.deadlines == old.deadlines && self.cells.len() == old.cells.len() {
            std::mem::swap(&mut self.slot.timers, &mut old.slot.timers);
            std::mem::swap(&mut self.cells, &mut old.cells);
        }
    }

    #[inline(always)]
    pub fn run(&mut self, lane: &mut Lane<'static>, outbox: &mut Outbox, work: Work<'_, '_>) {
        let (entry_points, _) = self.code.better.get().unwrap_or(&self.code.first);
        // SAFETY: the code is alive, and `new` checked the maps against its shapes.
        unsafe { entry_points.run(lane, &mut self.slot, outbox, work) };
    }
}
