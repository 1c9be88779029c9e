//! `make bench`: Weft against its peers, in one run. `docs/performance.md` gives the methods.

mod builds;
mod fairness;
mod forwarding;
mod linux_tcp;
mod linux_udp;
mod measure;
mod replay;
mod restart;
mod rpc;
mod servers;
mod swap;
mod tcp;
mod udp;
mod xdp;

use std::process::ExitCode;

use serde_json::{Value, json};

use crate::measure::Comparison;

#[global_allocator]
static ALLOCATOR: weft_admission::Meter = weft_admission::Meter;

enum Target {
    AtLeast(f64),
    AtMost(f64),
    /// A limit on Weft's own figure, and not on the ratio.
    Within(f64),
    None,
}

struct Benchmark {
    name: &'static str,
    unit: &'static str,
    target: Target,
    /// The error says why it cannot run here.
    run: fn() -> Result<Comparison, String>,
}

const fn benchmark(
    name: &'static str,
    unit: &'static str,
    target: Target,
    run: fn() -> Result<Comparison, String>,
) -> Benchmark {
    Benchmark {
        name,
        unit,
        target,
        run,
    }
}

const BENCHMARKS: &[Benchmark] = &[
    benchmark(
        "udp_rr_vs_linux",
        "round trips per CPU-second",
        Target::AtLeast(10.0),
        udp::throughput,
    ),
    benchmark("rtt_vs_linux", "ns", Target::AtMost(0.25), udp::latency),
    benchmark(
        "tcp_rr_vs_linux",
        "round trips per CPU-second",
        Target::AtLeast(10.0),
        tcp::round_trips,
    ),
    benchmark("tcp_many_vs_few", "ns", Target::None, tcp::scale),
    benchmark(
        "tcp_bulk_vs_linux",
        "bytes per CPU-second",
        Target::AtLeast(1.0),
        tcp::bulk,
    ),
    benchmark(
        "tcp_loss_vs_linux",
        "bytes per second",
        Target::AtLeast(0.9),
        tcp::loss,
    ),
    benchmark(
        "redis_vs_linux",
        "GETs per CPU-second",
        Target::AtLeast(2.0),
        servers::redis,
    ),
    benchmark(
        "nginx_vs_linux",
        "requests per CPU-second",
        Target::AtLeast(1.5),
        servers::nginx,
    ),
    benchmark("rpc_p99_vs_tcp", "ns", Target::None, rpc::compare),
    benchmark(
        "joint_vs_separate",
        "packets per second",
        Target::AtLeast(1.25),
        builds::separate,
    ),
    benchmark(
        "jit_vs_native",
        "packets per second",
        Target::AtLeast(0.95),
        builds::native,
    ),
    benchmark(
        "tcp_jit_vs_native",
        "packets per second",
        Target::AtLeast(1.0),
        builds::native_tcp,
    ),
    benchmark(
        "xdp_vs_kernel",
        "packets per second",
        Target::AtLeast(1.5),
        xdp::kernel,
    ),
    benchmark(
        "confined_vs_open",
        "packets per second",
        Target::AtLeast(0.95),
        xdp::open,
    ),
    benchmark(
        "forward_vs_testpmd",
        "packets per second",
        Target::AtLeast(0.9),
        forwarding::macswap,
    ),
    benchmark(
        "forward_vs_floor",
        "packets per second",
        Target::None,
        forwarding::floor,
    ),
    benchmark(
        "chain8_vs_chain1",
        "packets per second",
        Target::AtLeast(0.8),
        forwarding::long_chain,
    ),
    benchmark(
        "tenants256_vs_1",
        "packets per second",
        Target::AtLeast(0.7),
        forwarding::tenants,
    ),
    benchmark(
        "workers2_vs_1",
        "packets per second",
        Target::AtLeast(1.8),
        forwarding::workers,
    ),
    benchmark(
        "victim_p99_vs_unfair",
        "ns",
        Target::AtMost(0.2),
        fairness::victim,
    ),
    benchmark(
        "share_vs_weight",
        "percent of a core",
        Target::AtLeast(0.95),
        fairness::shares,
    ),
    benchmark(
        "idle256_vs_1",
        "µs of CPU per second",
        Target::Within(10_000.0),
        fairness::idle,
    ),
    benchmark("swap_vs_kernel", "ns", Target::AtMost(1.0), swap::compare),
    benchmark(
        "restart_vs_cold",
        "ms",
        Target::Within(1000.0),
        restart::compare,
    ),
    benchmark(
        "hardened_vs_plain",
        "packets per second",
        Target::None,
        xdp::hardened,
    ),
    benchmark(
        "keys_vs_plain",
        "packets per second",
        Target::None,
        builds::keys,
    ),
];

fn run(benchmark: &Benchmark) -> Option<Value> {
    println!("{}", benchmark.name);
    let outcome = std::thread::spawn(benchmark.run)
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    let Comparison { weft, peer, ratio } = outcome
        .inspect_err(|reason| println!("  SKIPPED: {reason}"))
        .ok()?;
    let verdict = |is_met| if is_met { "met" } else { "MISSED" };
    let target = match benchmark.target {
        Target::AtLeast(least) => format!(" (at least {least}: {})", verdict(ratio >= least)),
        Target::AtMost(most) => format!(" (at most {most}: {})", verdict(ratio <= most)),
        Target::Within(most) => format!(" (Weft at most {most}: {})", verdict(weft <= most)),
        Target::None => String::new(),
    };
    println!(
        "  Weft {weft:.0}, peer {peer:.0} {}; ratio {ratio:.3}{target}",
        benchmark.unit
    );
    let Benchmark { name, unit, .. } = benchmark;
    Some(json!({ "name": name, "weft": weft, "peer": peer, "unit": unit, "ratio": ratio }))
}

fn main() -> ExitCode {
    let only = std::env::args().nth(1);
    if only.as_deref() == Some("serve") {
        return builds::serve();
    }
    let chosen: Vec<_> = BENCHMARKS
        .iter()
        .filter(|benchmark| only.as_ref().is_none_or(|only| only == benchmark.name))
        .collect();
    if chosen.is_empty() {
        eprintln!(
            "there is no such benchmark: choose from {:?}",
            Vec::from_iter(BENCHMARKS.iter().map(|benchmark| benchmark.name))
        );
        return ExitCode::from(2);
    }
    measure::cores();
    let results: Value = chosen.into_iter().filter_map(run).collect();
    let folder = weft_testbed::source("target/bench");
    std::fs::create_dir_all(&folder)
        .and_then(|()| std::fs::write(folder.join("results.json"), format!("{results:#}\n")))
        .expect("the results are written");
    ExitCode::SUCCESS
}
