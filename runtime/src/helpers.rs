//! The helpers of [`weft_abi::helper`], as compiled code calls them.
//!
//! The caller has already turned each of the handler's pointers into a host address, and checked
//! that the bytes behind it are the handler's own. Keys and structs are private copies.
#![allow(unsafe_code)]

use core::ptr::NonNull;

use weft_abi::Plain;
use weft_abi::handler::errno::{EFAULT, EINVAL, EMSGSIZE, ENOBUFS, ENOENT};
use weft_abi::handler::{Send, region};
use weft_abi::map::{ALIGN, MapShape};

use crate::checksum::Sum;
use crate::map::{Errno, Map, Update};
use crate::queue::QueueError;
use crate::{Frame, Run, Shared};

/// One argument: a number, or a checked host address.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct Argument(pub *mut u8);

/// # Safety
/// Each argument is what [`weft_abi::helper::HELPERS`] says, checked as the module describes.
pub type HelperFn =
    unsafe extern "C" fn(&mut Run<'_, '_>, Argument, Argument, Argument, Argument, Argument) -> u64;

/// What a map argument points to. It is a constant of the image, so the map's code specialises.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct MapArgument {
    pub shape: MapShape,
    pub index: u32,
}

impl Argument {
    #[inline(always)]
    pub fn from_number(number: u64) -> Self {
        Self(core::ptr::without_provenance_mut(number as usize))
    }

    #[inline(always)]
    pub fn number(self) -> usize {
        self.0.addr()
    }

    /// # Safety
    /// The argument is an input or an output of `length` bytes.
    #[inline(always)]
    pub unsafe fn bytes<'h>(self, length: usize) -> Shared<'h> {
        // SAFETY: the caller's promise.
        unsafe { Shared::from_raw(NonNull::new_unchecked(self.0), length) }
    }

    /// The map, its region and the key.
    ///
    /// # Safety
    /// The argument is a map, and `key` is a key of it.
    #[inline(always)]
    unsafe fn map<'h>(
        self,
        run: &Run<'_, 'h>,
        key: Self,
    ) -> Result<(Map<'h>, u64, &'h [u8]), Errno> {
        // SAFETY: the caller's promise, and that of `Slot::maps`.
        unsafe {
            let MapArgument { shape, index } = self.0.cast::<MapArgument>().read();
            let start = run.slot.maps.get(index as usize).ok_or(EINVAL)?.start();
            core::hint::assert_unchecked(start.addr().get().is_multiple_of(ALIGN as usize));
            let map = Map::new(shape, Shared::from_raw(start, shape.bytes() as usize));
            let key = core::slice::from_raw_parts(key.0, shape.key_size as usize);
            Ok((
                map.ok_or(EINVAL)?,
                region::FIRST_MAP + u64::from(index),
                key,
            ))
        }
    }
}

macro_rules! helpers {
    ($(fn $name:ident($run:pat, $arguments:pat) $body:block)*) => {
        $(
            #[cfg_attr(weft_bitcode, unsafe(no_mangle))]
            unsafe extern "C" fn $name(
                run: &mut Run<'_, '_>,
                r1: Argument,
                r2: Argument,
                r3: Argument,
                r4: Argument,
                r5: Argument,
            ) -> u64 {
                #[inline(always)]
                fn body($run: &mut Run<'_, '_>, $arguments: [Argument; 5]) -> Result<u64, Errno> $body
                body(run, [r1, r2, r3, r4, r5]).unwrap_or_else(|error| -error as u64)
            }
        )*

        /// The native build of a helper, for the interpreter.
        pub fn by_name(name: &str) -> Option<HelperFn> {
            match name {
                $(stringify!($name) => Some($name),)*
                _ => None,
            }
        }
    };
}

helpers! {
    fn bpf_map_lookup_elem(run, [map, key, ..]) {
        // SAFETY: a map and its key.
        let found = unsafe { map.map(run, key) };
        let Ok((map, region, key)) = found else { return Ok(0) };
        Ok(map.find(key).map_or(0, |offset| region::pointer(region, 0) + offset as u64))
    }

    fn bpf_map_update_elem(run, [map, key, value, flags, _]) {
        let when = match flags.number() {
            0 => Update::Always,
            1 => Update::IfAbsent,
            2 => Update::IfPresent,
            _ => return Err(EINVAL),
        };
        // SAFETY: a map and its key.
        let (map, _, key) = unsafe { map.map(run, key) }?;
        // SAFETY: a value of that map.
        let value = unsafe { value.bytes(map.shape().value_size as usize) };
        map.update(key, value, when).map(|()| 0)
    }

    fn bpf_map_delete_elem(run, [map, key, ..]) {
        // SAFETY: a map and its key.
        let (map, _, key) = unsafe { map.map(run, key) }?;
        map.delete(key).map(|()| 0)
    }

    fn bpf_ktime_get_ns(run, _) {
        Ok(run.lane.now)
    }

    fn bpf_get_prandom_u32(run, _) {
        run.lane.random = run.lane.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let state = run.lane.random;
        let product = u128::from(state) * u128::from(state ^ 0xe703_7ed1_a0b4_28db);
        Ok(u64::from((product ^ product >> 64) as u32))
    }

    fn bpf_get_smp_processor_id(run, _) {
        Ok(run.lane.index.into())
    }

    fn weft_send(run, [send, header, length, ..]) {
        // SAFETY: a `Send`, and an input with its length.
        let (send, header) = unsafe {
            (send.0.cast::<Send>().read_unaligned(), header.bytes(length.number()))
        };
        crate::send::send(run, &send, header)
    }

    fn weft_push(run, [queue, header, header_length, offset, length]) {
        // SAFETY: an input with its length.
        let header = unsafe { header.bytes(header_length.number()) };
        let data = run.data.range(offset.number(), length.number()).ok_or(EFAULT)?;
        let pushed = run.lane.push(queue.number(), header.len() + data.len(), |entry| {
            entry.copy_from(0, header);
            entry.copy_from(header.len(), data);
        });
        pushed.map(|()| 0).map_err(|error| match error {
            QueueError::Full => ENOBUFS,
            QueueError::TooBig => EMSGSIZE,
            QueueError::Closed | QueueError::Corrupt => ENOENT,
        })
    }

    fn weft_timer_set(run, [key, deadline, ..]) {
        let key = u32::try_from(key.number()).map_err(|_| ENOENT)?;
        run.slot.timers.set(key, deadline.number() as u64).map(|()| 0).ok_or(ENOENT)
    }

    fn weft_defer(run, _) {
        run.slot.deferred = true;
        Ok(0)
    }

    fn weft_checksum_ok(run, [offset, ..]) {
        if run.frame_flags & Frame::NO_CHECKSUM != 0 {
            return Ok(1);
        }
        if run.frame_flags == 0 {
            return Ok(0);
        }
        // SAFETY: with frame flags set the data is a packet, which only this thread can write.
        let packet = unsafe { core::slice::from_raw_parts(run.data.start().as_ptr(), run.data.len()) };
        let context = &run.context;
        let pseudo = Sum::pseudo_header(context.remote, context.local, context.protocol, packet.len());
        let unfinished = run.frame_flags & Frame::FROM_KERNEL != 0
            && Plain::read(packet, offset.number()) == Some(pseudo.folded());
        Ok((unfinished || pseudo.with(packet).verifies()).into())
    }

    fn weft_data_read(run, [offset, to, length, ..]) {
        // SAFETY: an output with its length.
        read_into(unsafe { to.bytes(length.number()) }, run.data, offset.number())
    }

    fn weft_arena_read(run, [offset, to, length, ..]) {
        // SAFETY: an output with its length.
        read_into(unsafe { to.bytes(length.number()) }, run.lane.arena, offset.number())
    }

    fn weft_arena_write(run, [offset, from, length, ..]) {
        // SAFETY: an input with its length.
        let from = unsafe { from.bytes(length.number()) };
        run.lane.arena.copy_from(offset.number(), from).map(|()| 0).ok_or(EFAULT)
    }

    fn weft_arena_store(run, [offset, data_offset, length, ..]) {
        let from = run.data.range(data_offset.number(), length.number()).ok_or(EFAULT)?;
        run.lane.arena.copy_from(offset.number(), from).map(|()| 0).ok_or(EFAULT)
    }
}

/// Fills `to`, with zeros if the range is not all in `from`.
#[inline(always)]
fn read_into(to: Shared<'_>, from: Shared<'_>, offset: usize) -> Result<u64, Errno> {
    let Some(source) = from.range(offset, to.len()) else {
        to.clear();
        return Err(EFAULT);
    };
    to.copy_from(0, source);
    // The handler may check this copy, so LLVM must not go back to the original for it.
    core::sync::atomic::compiler_fence(core::sync::atomic::Ordering::SeqCst);
    Ok(0)
}
