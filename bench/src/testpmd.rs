//! `dpdk-testpmd`, at its prompt.

use std::process::Command;

use weft_testbed::Process;

pub struct Testpmd(Process);

impl Testpmd {
    pub fn check() -> Result<(), String> {
        let found = Command::new("dpdk-testpmd").arg("--help").output();
        found
            .map(drop)
            .map_err(|_| "there is no dpdk-testpmd: install dpdk-dev".into())
    }

    /// It forwards on the first core, and reads its orders on the second.
    pub fn start([worker, main]: [usize; 2], devices: &str, options: &str) -> Self {
        let line = format!(
            "-oL dpdk-testpmd --lcores 0@{main},1@{worker} --no-pci --no-huge -m 256 --no-shconf \
             --no-telemetry {devices} -- --interactive --no-mlockall --no-flush-rx \
             --total-num-mbufs=16384 --mbcache=512 {options}"
        );
        let mut command = Command::new("stdbuf");
        command.args(line.split_whitespace());
        let mut testpmd = Self(Process::spawn(command));
        testpmd.sent();
        give_huge_pages(testpmd.id());
        testpmd
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    pub fn order(&mut self, line: &str) {
        self.0.type_line(line);
    }

    /// How many packets its first port has sent.
    pub fn sent(&mut self) -> u64 {
        self.order("show port stats 0");
        self.0.expect("NIC statistics");
        let line = self.0.expect("TX-packets:");
        let count = line
            .split_whitespace()
            .nth(1)
            .and_then(|count| count.parse().ok());
        count.expect("testpmd counts")
    }
}

/// Puts a DPDK program's memory on transparent huge pages, as Weft does with its own.
#[allow(unsafe_code)]
pub fn give_huge_pages(process: u32) {
    let maps = std::fs::read_to_string(format!("/proc/{process}/maps")).expect("the process runs");
    let line = maps.lines().find(|line| line.contains("memfd:nohuge"));
    let Some((start, end)) = line.and_then(|line| line.split(' ').next()?.split_once('-')) else {
        return;
    };
    let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).unwrap_or(0));
    let range = libc::iovec {
        iov_base: std::ptr::without_provenance_mut(start),
        iov_len: end - start,
    };
    // SAFETY: the advice changes no byte, and the descriptor is closed once.
    unsafe {
        let handle = libc::syscall(libc::SYS_pidfd_open, process, 0);
        libc::syscall(
            libc::SYS_process_madvise,
            handle,
            &raw const range,
            1,
            libc::MADV_COLLAPSE,
            0,
        );
        libc::close(handle as i32);
    }
    // The call reports an error if any part is still untouched, so the outcome is read instead.
    let totals =
        std::fs::read_to_string(format!("/proc/{process}/smaps_rollup")).unwrap_or_default();
    if totals
        .lines()
        .any(|line| line.starts_with("ShmemPmdMapped:") && line.ends_with(" 0 kB"))
    {
        println!("  the peer has no huge pages, so Weft may have an advantage");
    }
}
