//! DPDK: its start, its buffer pool and its ports.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};

use weft_abi::{Counter, Counters};
use weft_runtime::{Buffer, Frame};

use crate::settings::PortSettings;

/// The most frames in one call, as in the shim.
pub const BURST: usize = 64;
/// The buffers that one queue pair can hold.
pub const QUEUE_BUFFERS: usize = 2048;
/// The drivers whose frames come from Linux's own stack.
const KERNEL_DRIVERS: [&str; 4] = ["net_af_packet", "net_af_xdp", "net_tap", "net_pcap"];

#[repr(C)]
struct RawFrame {
    buffer: NonNull<u8>,
    start: u16,
    length: u16,
}

unsafe extern "C" {
    fn rte_eal_init(count: c_int, arguments: *mut *mut c_char) -> c_int;
    safe fn rte_thread_register() -> c_int;
    fn rte_eth_dev_stop(port: u16) -> c_int;
    fn rte_eth_dev_close(port: u16) -> c_int;
    safe fn weft_dpdk_errno() -> c_int;
    fn weft_dpdk_pool(count: c_uint, headroom: u16, size: u16) -> Option<NonNull<c_void>>;
    fn weft_dpdk_take(pool: Mempool, buffers: *mut NonNull<u8>, count: c_uint) -> c_uint;
    fn weft_dpdk_give(buffer: NonNull<u8>);
    fn weft_dpdk_find(name: *const c_char) -> c_int;
    fn weft_dpdk_start(port: u16, pool: Mempool, queues: u16, mtu: u16) -> c_int;
    fn weft_dpdk_receive(
        port: u16,
        queue: u16,
        pool: Mempool,
        frames: *mut RawFrame,
        unusable: &mut u64,
    ) -> c_uint;
    fn weft_dpdk_transmit(port: u16, queue: u16, frames: *const RawFrame, count: c_uint) -> c_uint;
}

/// The process's one pool, which is never freed.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Mempool(NonNull<c_void>);

// SAFETY: a mempool takes many producers and consumers.
unsafe impl Send for Mempool {}
// SAFETY: as above.
unsafe impl Sync for Mempool {}

fn failure(what: String, errno: c_int) -> io::Error {
    io::Error::other(format!(
        "{what} ({})",
        io::Error::from_raw_os_error(errno.abs())
    ))
}

fn is_virtual(port: &PortSettings) -> bool {
    port.device.starts_with("net_") || port.device.starts_with("eth_")
}

fn free_hugepage_megabytes() -> usize {
    let info = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let field = |name| {
        info.lines().find_map(|line| {
            line.strip_prefix(name)?
                .split_whitespace()
                .next()?
                .parse()
                .ok()
        })
    };
    field("HugePages_Free:").unwrap_or(0_usize) * field("Hugepagesize:").unwrap_or(0) / 1024
}

fn arguments(ports: &[PortSettings], extra: &[String], buffers: usize) -> io::Result<Vec<String>> {
    let allowed = nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(0))?;
    let core = (0..nix::sched::CpuSet::count())
        .find(|&core| allowed.is_set(core) == Ok(true))
        .unwrap_or(0);
    let megabytes = 64 + buffers * (Buffer::SIZE + 512) / (1 << 20);
    let mut line = format!("weft --lcores 0@{core} --no-telemetry --log-level *:warning");
    line += &match ports.iter().all(is_virtual) {
        false => " --in-memory".into(),
        true if free_hugepage_megabytes() >= 2 * megabytes => {
            " --no-pci --in-memory --iova-mode=va".into()
        }
        true => format!(" --no-pci --no-huge --no-shconf --iova-mode=va -m {megabytes}"),
    };
    let devices = ports.iter().map(|port| {
        format!(
            "--{}={}",
            if is_virtual(port) { "vdev" } else { "allow" },
            port.device
        )
    });
    Ok(line
        .split(' ')
        .map(String::from)
        .chain(devices)
        .chain(extra.iter().cloned())
        .collect())
}

/// Starts DPDK with these devices and a pool of `buffers`. It pins the calling thread.
pub fn start(ports: &[PortSettings], extra: &[String], buffers: usize) -> io::Result<Mempool> {
    static STARTED: AtomicBool = AtomicBool::new(false);
    if STARTED.swap(true, Ordering::SeqCst) {
        return Err(io::Error::other("DPDK can start only once in a process"));
    }
    let arguments = arguments(ports, extra, buffers)?
        .into_iter()
        .map(|argument| Ok(CString::new(argument)?.into_raw()));
    let arguments = arguments.collect::<io::Result<Vec<_>>>()?.leak();
    // SAFETY: the strings and their list are leaked, since DPDK may keep them.
    if unsafe { rte_eal_init(arguments.len() as c_int, arguments.as_mut_ptr()) } < 0 {
        let advice = "DPDK did not start: see its messages above, and check each port's device \
                      string, that Weft runs as root, and that a physical device has hugepages \
                      and VFIO";
        return Err(failure(advice.into(), weft_dpdk_errno()));
    }
    // SAFETY: DPDK has started.
    let pool = unsafe {
        weft_dpdk_pool(
            buffers as c_uint,
            Buffer::HEADROOM as u16,
            Buffer::SIZE as u16,
        )
    };
    pool.map(Mempool).ok_or_else(|| {
        failure(
            format!("DPDK has no room for {buffers} buffers: reserve more hugepages"),
            weft_dpdk_errno(),
        )
    })
}

impl Mempool {
    /// Gives the calling thread a cache of buffers. It works without one, only more slowly.
    pub fn join(self) {
        rte_thread_register();
    }

    /// Takes [`BURST`] buffers, or none.
    pub fn take(self, mut each: impl FnMut(Buffer)) {
        let mut buffers = [NonNull::dangling(); BURST];
        // SAFETY: there is room for the buffers, and each is a whole, unused one of the pool.
        unsafe {
            let count = weft_dpdk_take(self, buffers.as_mut_ptr(), BURST as c_uint);
            buffers[..count as usize]
                .iter()
                .for_each(|&buffer| each(Buffer::from_raw(buffer)));
        }
    }

    pub fn give(self, buffer: Buffer) {
        // SAFETY: while there is a mempool, every buffer of the dataplane is from it.
        unsafe { weft_dpdk_give(buffer.into_raw()) };
    }
}

/// A started device. It stops when its last queue is dropped.
struct Device(u16);

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: no queue of the device is left to use it.
        unsafe {
            rte_eth_dev_stop(self.0);
            rte_eth_dev_close(self.0);
        }
    }
}

/// One receive and one transmit queue of a port, which one worker owns.
pub struct Queue {
    device: std::sync::Arc<Device>,
    index: u16,
    pool: Mempool,
    flags: u8,
    waiting: Vec<RawFrame>,
    pub counters: Counters,
}

// SAFETY: the waiting buffers have one owner.
unsafe impl Send for Queue {}

/// Starts a port with a queue for each worker, or as many as it has.
pub fn open(port: &PortSettings, pool: Mempool, workers: usize) -> io::Result<Vec<Queue>> {
    let name = CString::new(port.device.split(',').next().unwrap_or_default())?;
    let check = |result: c_int, what: &str| match result {
        0.. => Ok(result as u16),
        _ => Err(failure(
            format!(
                "port `{}`: DPDK cannot {what} `{}`; check the device string, and that its \
                 interface exists",
                port.name, port.device
            ),
            result,
        )),
    };
    // SAFETY: a mempool shows that DPDK has started.
    let id = check(unsafe { weft_dpdk_find(name.as_ptr()) }, "make")?;
    // SAFETY: the port exists.
    let queues = check(
        unsafe { weft_dpdk_start(id, pool, workers as u16, port.mtu) },
        "start",
    )?;
    let device = std::sync::Arc::new(Device(id));
    let from_kernel = KERNEL_DRIVERS
        .iter()
        .any(|driver| port.device.starts_with(driver));
    let queue = |index| Queue {
        device: device.clone(),
        index,
        pool,
        flags: if from_kernel { Frame::FROM_KERNEL } else { 0 },
        waiting: Vec::with_capacity(BURST),
        counters: Counters::default(),
    };
    Ok((0..queues).map(queue).collect())
}

impl Queue {
    /// Adds up to [`BURST`] frames to `frames`.
    #[inline]
    pub fn receive(&mut self, frames: &mut Vec<Frame>) {
        let (mut raw, mut unusable) = ([const { MaybeUninit::<RawFrame>::uninit() }; BURST], 0);
        // SAFETY: this worker owns the queue, and there is room for a burst.
        let count = unsafe {
            weft_dpdk_receive(
                self.device.0,
                self.index,
                self.pool,
                raw.as_mut_ptr().cast(),
                &mut unusable,
            )
        };
        for raw in &raw[..count as usize] {
            // SAFETY: the shim filled this many, each with a whole buffer that is now ours.
            let (raw, buffer) = unsafe {
                (
                    raw.assume_init_ref(),
                    Buffer::from_raw(raw.assume_init_ref().buffer),
                )
            };
            let mut frame = Frame::at(
                buffer,
                raw.start.into(),
                usize::from(raw.length).min(Buffer::FRAME),
            );
            frame.flags = self.flags;
            frames.push(frame);
        }
        self.counters.add(Counter::Received, count.into());
        self.counters.add(Counter::DropTooBig, unusable);
    }

    #[inline]
    pub fn send(&mut self, frame: Frame) {
        let (start, length) = (frame.start() as u16, frame.bytes().len() as u16);
        self.waiting.push(RawFrame {
            buffer: frame.into_buffer().into_raw(),
            start,
            length,
        });
        if self.waiting.len() == BURST {
            self.flush();
        }
    }

    #[inline]
    pub fn flush(&mut self) {
        let count = self.waiting.len() as c_uint;
        if count > 0 {
            // SAFETY: this worker owns the queue, and gives the buffers up.
            let sent = unsafe {
                weft_dpdk_transmit(self.device.0, self.index, self.waiting.as_ptr(), count)
            };
            self.waiting.clear();
            self.counters.add(Counter::Sent, sent.into());
            self.counters
                .add(Counter::DropCongested, (count - sent).into());
        }
    }
}
