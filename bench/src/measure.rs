//! Cores, CPU time, and interleaved runs.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

#[derive(Clone, Copy, Debug)]
pub struct Comparison {
    pub weft: f64,
    pub peer: f64,
    pub ratio: f64,
    /// The ratios between which the middle half of the runs lie.
    pub spread: [f64; 2],
}

/// The two cores that everything runs on. On a machine with one, they are the same.
pub fn cores() -> [usize; 2] {
    static CORES: LazyLock<[usize; 2]> = LazyLock::new(|| {
        let allowed = sched_getaffinity(Pid::from_raw(0)).expect("a thread has an affinity");
        let mut cores = (0..CpuSet::count())
            .rev()
            .filter(|&core| allowed.is_set(core) == Ok(true));
        let last = cores.next().unwrap_or(0);
        [last, cores.next().unwrap_or(last)]
    });
    *CORES
}

/// Pins the calling thread, and the threads and processes that it goes on to start.
pub fn pin(cores: &[usize]) {
    let mut set = CpuSet::new();
    cores
        .iter()
        .try_for_each(|&core| set.set(core))
        .and_then(|()| sched_setaffinity(Pid::from_raw(0), &set))
        .expect("the cores are ours");
}

/// The seconds that our cores have spent idle, or that a hypervisor has taken from them.
fn unused_seconds(cores: &[usize]) -> f64 {
    let table = std::fs::read_to_string("/proc/stat").expect("/proc is mounted");
    let rows = table
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>());
    let ours = rows.filter(|row| cores.iter().any(|core| row[0] == format!("cpu{core}")));
    // Idle, waiting for I/O, and stolen, in hundredths of a second.
    ours.flat_map(|row| [4, 5, 8].map(|column| row[column].parse::<f64>().unwrap_or(0.0)))
        .sum::<f64>()
        / 100.0
}

/// What `work` returns, for each second that either core was busy, in any process or the kernel.
pub fn per_cpu_second(work: impl FnOnce() -> u64) -> f64 {
    let mut cores = cores().to_vec();
    cores.dedup();
    let (unused, started) = (unused_seconds(&cores), Instant::now());
    let count = work();
    count as f64
        / (cores.len() as f64 * started.elapsed().as_secs_f64() - (unused_seconds(&cores) - unused))
}

/// Calls `step` for `time`, and adds up what it returns.
pub fn repeat_for(time: Duration, mut step: impl FnMut() -> u64) -> u64 {
    let (started, mut count) = (Instant::now(), 0);
    while started.elapsed() < time {
        count += (0..16).map(|_| step()).sum::<u64>();
    }
    count
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn quartiles(mut values: Vec<f64>) -> [f64; 2] {
    values.sort_by(f64::total_cmp);
    let outer = values.len() / 4;
    [values[outer], values[values.len() - 1 - outer]]
}

/// Runs the two in turn, each going first half of the time. The ratio is the median of the pairs'.
pub fn interleave(
    rounds: usize,
    mut weft: impl FnMut() -> f64,
    mut peer: impl FnMut() -> f64,
) -> Comparison {
    let pair = |round: usize| match round % 2 {
        0 => (weft(), peer()),
        _ => {
            let first = peer();
            (weft(), first)
        }
    };
    let pairs: Vec<_> = (0..=rounds).map(pair).skip(1).collect();
    let of = |pick: fn(&(f64, f64)) -> f64| median(pairs.iter().map(pick).collect());
    Comparison {
        weft: of(|pair| pair.0),
        peer: of(|pair| pair.1),
        ratio: of(|pair| pair.0 / pair.1),
        spread: quartiles(pairs.iter().map(|pair| pair.0 / pair.1).collect()),
    }
}

/// Tries each placement, prints how it did, and returns the one with the highest `merit`.
pub fn best<P: Copy + std::fmt::Debug>(
    side: &str,
    placements: &[P],
    merit: fn(f64) -> f64,
    mut measure: impl FnMut(P) -> f64,
) -> P {
    let tried = placements.iter().map(|&placement| {
        let result = median((0..3).map(|_| measure(placement)).collect());
        println!("  {side}, {placement:?}: {result:.0}");
        (placement, merit(result))
    });
    tried
        .max_by(|a, b| a.1.total_cmp(&b.1))
        .expect("there is a placement")
        .0
}
