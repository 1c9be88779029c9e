//! DPDK: its start, its buffer pool and its ports.

mod arguments;
mod device;
mod mempool;
mod queue;

use std::ffi::c_int;
use std::io;

pub use self::device::{Device, Rule};
pub use self::mempool::Mempool;
pub use self::queue::Queue;

/// The most frames in one call, as in `burst.c`.
pub const BURST: usize = 64;
/// The buffers that one queue pair can hold.
pub const QUEUE_BUFFERS: usize = 2048;

fn failure(what: String, errno: c_int) -> io::Error {
    let cause = io::Error::from_raw_os_error(errno.abs());
    io::Error::other(format!("{what} ({cause})"))
}
