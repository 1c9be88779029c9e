//! A port of DPDK's: what it can do, and the rules that steer tenants to its queues.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::io;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use weft_abi::Address;
use weft_runtime::Frame;

use super::{BURST, Mempool, Queue, failure};

/// The drivers whose frames come from Linux's own stack. What offloads they have are software.
const KERNEL_DRIVERS: [&str; 4] = ["net_af_packet", "net_af_xdp", "net_tap", "net_pcap"];
/// The drivers that carry any frame that fits a buffer, though they claim an MTU of 1,500.
const MODEST_DRIVERS: [&str; 2] = ["net_af_packet", "net_memif"];

/// As in `setup.c`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Abilities {
    queues: u16,
    pub cars: u16,
    pub verifies: bool,
    pub finishes: bool,
    hashes: bool,
}

unsafe extern "C" {
    fn rte_eth_dev_stop(port: u16) -> c_int;
    fn rte_eth_dev_close(port: u16) -> c_int;
    fn rte_flow_destroy(port: u16, flow: NonNull<c_void>, error: *mut c_void) -> c_int;
    fn weft_dpdk_find(name: *const c_char) -> c_int;
    fn weft_dpdk_start(port: u16, pool: NonNull<c_void>, mtu: u16, _: &mut Abilities) -> c_int;
    fn weft_dpdk_steer(
        port: u16,
        vlan: u16,
        address: *const u8,
        size: c_uint,
        queues: *const u16,
        count: c_uint,
    ) -> Option<NonNull<c_void>>;
}

/// A started port. It stops when nothing is left to use it.
pub(super) struct Started(pub u16);

impl Drop for Started {
    fn drop(&mut self) {
        // SAFETY: no queue or rule of the port is left.
        unsafe {
            rte_eth_dev_stop(self.0);
            rte_eth_dev_close(self.0);
        }
    }
}

/// Packets for an address are best received by these workers.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Rule {
    pub vlan: u16,
    pub address: Address,
    pub workers: Vec<u16>,
}

struct Flow(Arc<Started>, NonNull<c_void>);

// SAFETY: DPDK locks around a port's rules.
unsafe impl Send for Flow {}

impl Drop for Flow {
    fn drop(&mut self) {
        // SAFETY: the rule is the port's, and is destroyed once.
        unsafe { rte_flow_destroy(self.0.0, self.1, null_mut()) };
    }
}

pub struct Device {
    name: String,
    port: Arc<Started>,
    queues: u16,
    /// Nothing for a rule that the device refused.
    flows: HashMap<Rule, Option<Flow>>,
    has_refused: bool,
}

impl Device {
    /// Starts a port with a queue for each worker, or as many as it has.
    pub fn open(
        device: &str,
        (mtu, offloads): (u16, Option<bool>),
        pool: Mempool,
        workers: usize,
    ) -> io::Result<(Self, Vec<Queue>)> {
        let name = device.split(',').next().unwrap_or_default();
        let is_among = |drivers: &[&str]| drivers.iter().any(|driver| name.starts_with(driver));
        let check = |result: c_int, what: &str| match result {
            0.. => Ok(result as u16),
            _ if result == -libc::EMSGSIZE => Err(io::Error::other(format!(
                "`{name}` cannot carry an MTU of {mtu}: lower `mtu`"
            ))),
            _ => Err(failure(
                format!(
                    "DPDK cannot {what} `{device}`; check the device string, and that its \
                     interface exists"
                ),
                result,
            )),
        };
        let text = CString::new(name)?;
        // SAFETY: a mempool shows that DPDK has started.
        let id = check(unsafe { weft_dpdk_find(text.as_ptr()) }, "make")?;
        let is_kernels = is_among(&KERNEL_DRIVERS);
        let offloads = offloads.unwrap_or(!is_kernels);
        let mut it = Abilities {
            queues: workers as u16,
            cars: BURST as u16,
            verifies: offloads,
            finishes: offloads,
            hashes: true,
        };
        let claimed = if is_among(&MODEST_DRIVERS) {
            mtu.min(1500)
        } else {
            mtu
        };
        // SAFETY: the port exists.
        let started = unsafe { weft_dpdk_start(id, pool.raw, claimed, &mut it) };
        check(started, "start")?;
        log::info!(
            "{name}: DPDK, queues: {}, offloads: {:?}",
            it.queues,
            it.names()
        );

        let port = Arc::new(Started(id));
        let flags = if is_kernels { Frame::FROM_KERNEL } else { 0 };
        let queues = (0..it.queues).map(|index| Queue::new(&port, index, pool, it, flags));
        let queues = queues.collect();
        let device = Self {
            name: name.into(),
            port,
            queues: it.queues,
            flows: HashMap::new(),
            has_refused: false,
        };
        Ok((device, queues))
    }

    /// Brings the device's rules in line with these, as far as it will. They are only hints: the
    /// switch hands on a packet that comes to the wrong worker.
    pub fn steer(&mut self, rules: impl Iterator<Item = Rule>) {
        let mut old = std::mem::take(&mut self.flows);
        let has_queues = |rule: &Rule| rule.workers.iter().all(|&worker| worker < self.queues);
        let mut new = Vec::new();
        for rule in rules.filter(|rule| self.queues > 1 && has_queues(rule)) {
            match old.remove(&rule) {
                Some(flow) => _ = self.flows.insert(rule, flow),
                None => new.push(rule),
            }
        }
        // A device may refuse a second rule for an address.
        drop(old);
        for rule in new {
            let flow = self.create(&rule);
            if flow.is_none() && !std::mem::replace(&mut self.has_refused, true) {
                log::info!(
                    "{}: it refuses a rule, so software steers tenants",
                    self.name
                );
            }
            self.flows.insert(rule, flow);
        }
    }

    fn create(&self, rule: &Rule) -> Option<Flow> {
        let whole = rule.address.v6();
        let address = &whole[if rule.address.is_v4() { 12 } else { 0 }..];
        let queues = Some(&rule.workers).filter(|workers| !workers.is_empty())?;
        // SAFETY: the port has started, and both lists come with their lengths.
        let flow = unsafe {
            weft_dpdk_steer(
                self.port.0,
                rule.vlan,
                address.as_ptr(),
                address.len() as c_uint,
                queues.as_ptr(),
                queues.len() as c_uint,
            )
        };
        Some(Flow(self.port.clone(), flow?))
    }
}

impl Abilities {
    fn names(&self) -> Vec<&str> {
        let all = [
            (self.verifies, "rx-checksum"),
            (self.finishes, "tx-checksum"),
            (self.cars > 1, "segmentation"),
            (self.hashes, "rss"),
        ];
        let on = all.into_iter().filter(|&(is_on, _)| is_on);
        on.map(|(_, name)| name).collect()
    }
}
