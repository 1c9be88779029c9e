//! The device, and buffers in its arena.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use weft_guest_driver::{Buffer, Device, Options, Program, Waitable};

use crate::error::{Failure, Outcome, boxed, number, status};
use crate::queues::{weft_receiver, weft_sender};
use crate::slice;

pub struct weft_device {
    pub(crate) device: Device,
    /// By the numbers that C knows them by.
    pub(crate) programs: Vec<Option<Program>>,
}

/// Bytes of the arena, which handlers reach by their offset.
pub struct weft_buffer(Buffer);

#[repr(C)]
pub struct weft_info {
    lanes: u32,
    mtu: u32,
    address_count: u32,
    mac: [u8; 6],
    /// An IPv4 address has the form ::ffff:a.b.c.d, and a prefix length of up to 32.
    addresses: [[u8; 16]; 8],
    prefix_lengths: [u8; 8],
}

impl weft_device {
    pub(crate) fn program(&self, number: c_int) -> Outcome<Program> {
        let found = self.programs.get(number as usize).copied().flatten();
        found.ok_or_else(|| Failure::new(libc::EINVAL, format!("no program {number} is loaded")))
    }
}

/// Opens the guest's device or, given a tenant's socket, attaches as a process. An arena of 0 bytes
/// means 16 MiB.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weft_device_open(
    socket: *const c_char,
    arena_bytes: usize,
) -> Option<Box<weft_device>> {
    let mut options = Options::default();
    if arena_bytes > 0 {
        options.arena_bytes = arena_bytes;
    }
    boxed(|| {
        let device = match socket.is_null() {
            true => Device::find(&options),
            false => Device::connect(
                OsStr::from_bytes(CStr::from_ptr(socket).to_bytes()),
                &options,
            ),
        }?;
        let programs = Vec::new();
        Ok(weft_device { device, programs })
    })
}

/// Close its queues and free its buffers first.
#[unsafe(no_mangle)]
pub extern "C" fn weft_device_close(device: Option<Box<weft_device>>) {
    drop(device);
}

#[unsafe(no_mangle)]
pub extern "C" fn weft_device_info(device: &weft_device) -> weft_info {
    let given = device.device.info();
    let mut info = weft_info {
        lanes: given.lanes,
        mtu: given.mtu,
        address_count: given.addresses.len() as u32,
        mac: given.mac,
        addresses: Default::default(),
        prefix_lengths: Default::default(),
    };
    for (index, &(address, length)) in given.addresses.iter().enumerate() {
        info.prefix_lengths[index] = length;
        info.addresses[index] = match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        };
    }
    info
}

/// Sleeps until a receiver holds an entry, or a sender has room for the one that last did not fit.
/// Returns 1, or 0 once the milliseconds have passed; fewer than 0 are for ever.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weft_device_wait(
    device: &mut weft_device,
    receivers: *const *mut weft_receiver,
    receiver_count: usize,
    senders: *const *mut weft_sender,
    sender_count: usize,
    milliseconds: c_int,
) -> c_int {
    let receivers = slice(receivers, receiver_count)
        .iter()
        .map(|&end| &(*end).0 as &dyn Waitable);
    let senders = slice(senders, sender_count)
        .iter()
        .map(|&end| &(*end).0 as &dyn Waitable);
    let queues: Vec<_> = receivers.chain(senders).collect();
    let timeout = u64::try_from(milliseconds).map_or(Duration::MAX, Duration::from_millis);
    number(|| Ok(device.device.wait(&queues, timeout)?.into()))
}

/// Deals with a restarted backend. A program that spins instead of waiting calls this now and then.
#[unsafe(no_mangle)]
pub extern "C" fn weft_device_poll(device: &mut weft_device) -> c_int {
    status(|| Ok(device.device.poll()?))
}

/// The bytes are zeroed.
#[unsafe(no_mangle)]
pub extern "C" fn weft_buffer_allocate(
    device: &weft_device,
    size: usize,
) -> Option<Box<weft_buffer>> {
    boxed(|| Ok(weft_buffer(device.device.allocate(size)?)))
}

#[unsafe(no_mangle)]
pub extern "C" fn weft_buffer_data(buffer: &weft_buffer) -> *mut c_void {
    buffer.0.bytes().start().as_ptr().cast()
}

#[unsafe(no_mangle)]
pub extern "C" fn weft_buffer_offset(buffer: &weft_buffer) -> u32 {
    buffer.0.offset()
}

#[unsafe(no_mangle)]
pub extern "C" fn weft_buffer_free(buffer: Option<Box<weft_buffer>>) {
    drop(buffer);
}
