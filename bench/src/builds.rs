//! One worker's packet rate, with UDP built or run in other ways.
#![allow(unsafe_code)]

use std::mem::offset_of;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use weft_abi::Counter;
use weft_abi::map::MapShape;
use weft_admission::Policy;
use weft_backend::Provider;
use weft_jit::peers;
use weft_runtime::{Run, Slot};
use weft_testbed::{Backend, programs, run, source};

use crate::measure::{Comparison, cores, interleave, pin, repeat_for};
use crate::udp::{IN_FLIGHT, Pair, Placement};

/// Tells the backend how to build: `separate`, or the path of native bitcode.
const BUILD: &str = "WEFT_BENCH_BUILD";

/// This program as `weft serve`.
pub fn serve() -> ExitCode {
    let compile = |program: &_, options| match std::env::var(BUILD).unwrap_or_default().as_str() {
        "" => weft_jit::compile(program, options),
        "separate" => peers::separate(program),
        path => peers::native(&std::fs::read(path).expect("the bitcode is there")),
    };
    // SAFETY: the only tenants are the benchmark's, and they load the stock UDP.
    weft_backend::main(unsafe { Provider::default().with_compiler(compile) })
}

fn start(build: &str, config: &str) -> Pair {
    let build = build.to_owned();
    let launch = move || {
        let mut command = Command::new(std::env::current_exe().expect("the program has a path"));
        command.env(BUILD, &build);
        command
    };
    Pair::new(
        Backend::start_with(&Placement::OneCore.config(config), launch),
        Placement::OneCore,
    )
}

/// Datagrams sent and delivered, for each second that the worker charged to the two tenants.
fn rate(pair: &mut Pair) -> f64 {
    let charged = |pair: &mut Pair| {
        let tenants = [&mut pair.client, &mut pair.server];
        tenants
            .map(|tenant| {
                tenant
                    .udp
                    .device()
                    .counters()
                    .expect("the device works")
                    .get(Counter::Cycles)
            })
            .iter()
            .sum::<u64>()
    };
    // SAFETY: every x86-64 CPU has the instruction.
    let stamp = || unsafe { std::arch::x86_64::_rdtsc() };
    let (before, started, first) = (charged(pair), Instant::now(), stamp());
    let packets = 2 * repeat_for(Duration::from_millis(40), || pair.round_trips(IN_FLIGHT));
    let hertz = (stamp() - first) as f64 / started.elapsed().as_secs_f64();
    packets as f64 * hertz / (charged(pair) - before) as f64
}

/// Where code and queues happen to lie moves the rate, so each side is started several times.
fn compare(weft: (&str, &str), peer: (&str, &str)) -> Result<Comparison, String> {
    let [mut ours, mut theirs] =
        [weft, peer].map(|(build, config)| [(); 5].map(|()| start(build, config)));
    pin(&cores()[..1]);
    let (mut first, mut second) = ((0..5).cycle(), (0..5).cycle());
    Ok(interleave(
        75,
        || rate(&mut ours[first.next().unwrap_or(0)]),
        || rate(&mut theirs[second.next().unwrap_or(0)]),
    ))
}

pub fn separate() -> Result<Comparison, String> {
    compare(("", ""), ("separate", ""))
}

pub fn keys() -> Result<Comparison, String> {
    match std::fs::read_to_string("/proc/cpuinfo").is_ok_and(|cpu| cpu.contains(" ospke")) {
        true => compare(("", "protection_keys = true"), ("", "")),
        false => Err("this CPU has no protection keys".into()),
    }
}

pub fn native() -> Result<Comparison, String> {
    let udp = weft_admission::admit(weft_protos::udp::OBJECT, &Policy::default())
        .expect("UDP is admitted");
    let MapShape {
        kind,
        key_size,
        value_size,
        max_entries,
    } = udp.summary().maps[0].shape;
    let offsets = [
        ("RUN_CONTEXT", offset_of!(Run<'_, '_>, context)),
        ("RUN_DATA", Run::DATA_AT[0]),
        ("RUN_DATA_LENGTH", Run::DATA_AT[1]),
        ("RUN_SLOT", offset_of!(Run<'_, '_>, slot)),
        ("SLOT_MAPS", offset_of!(Slot<'_>, maps)),
    ];
    let bitcode = tempfile::NamedTempFile::new().expect("a temporary file");
    let mut clang = programs::clang();
    clang
        .args([
            "-O3",
            "-march=native",
            "-std=gnu23",
            "-fno-strict-aliasing",
            "-fPIC",
            "-emit-llvm",
            "-c",
            "-o",
        ])
        .arg(bitcode.path());
    clang.args(offsets.map(|(name, offset)| format!("-D{name}={offset}")));
    run(clang
        .arg(format!(
            "-DMAP_SHAPE={kind},{key_size},{value_size},{max_entries}"
        ))
        .arg(source("bench/native.c")));
    compare(("", ""), (&bitcode.path().to_string_lossy(), ""))
}
