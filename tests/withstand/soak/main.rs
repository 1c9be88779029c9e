//! `weft-soak MINUTES [SEED]`: checked `traffic`, while the `site` is disturbed at random.
//!
//! Only a restart of the backend excuses a lost datagram, and nothing excuses a wrong byte of TCP.
//! A restart also hides `growth`, so the middle of the run has none: there one backend takes all
//! the other disturbances, and its size early on is compared with its size at the end.

mod growth;
mod site;
mod traffic;

use std::collections::BTreeMap;
use std::ops::Range;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use growth::Sample;
use site::{DISTURBANCES, RESTARTS, Site};
use traffic::Flow;

/// The part of the run that one backend lives through.
const UNBROKEN: Range<f64> = 0.15..0.85;
const PAUSE: Duration = Duration::from_millis(250);
/// Where there are restarts, they are one disturbance in this many.
const RESTART_EVERY: u32 = 12;
const REPORT_EVERY: Duration = Duration::from_secs(60);

fn arguments() -> Option<(Duration, u64)> {
    let mut words = std::env::args().skip(1);
    let minutes: f64 = words.next()?.parse().ok().filter(|&it| it > 0.0)?;
    let seed = words.next().map(|seed| seed.parse());
    Some((
        Duration::try_from_secs_f64(60.0 * minutes).ok()?,
        seed.unwrap_or(Ok(fastrand::u32(..).into())).ok()?,
    ))
}

fn main() -> ExitCode {
    let Some((length, seed)) = arguments() else {
        eprintln!("usage: weft-soak MINUTES [SEED], as in `make soak MINUTES=30`");
        return ExitCode::from(2);
    };
    println!("soaking for {length:?}, with seed {seed}");
    let (mut site, mut random) = (Site::open(), fastrand::Rng::with_seed(seed));
    let flows = traffic::start(&site);
    let (mut done, mut samples) = (BTreeMap::<&str, u64>::new(), Vec::new());
    let (started, mut reported) = (Instant::now(), Instant::now());
    while started.elapsed() < length && flows.iter().all(Flow::is_sound) {
        let progress = started.elapsed().div_duration_f64(length);
        let is_unbroken = UNBROKEN.contains(&progress);
        let is_due = done.is_empty() || random.u32(..RESTART_EVERY) == 0;
        let choices = match !is_unbroken && is_due {
            true => &RESTARTS[..],
            false => &DISTURBANCES[..],
        };
        let (name, disturb) = choices[random.usize(..choices.len())];
        site.doing = name;
        disturb(&mut site, &mut random);
        *done.entry(name).or_default() += 1;
        std::thread::sleep(PAUSE);
        site.check_log();
        let sample = Sample::of(&site.backend);
        samples.extend(is_unbroken.then_some(sample));
        if reported.elapsed() > REPORT_EVERY {
            reported = Instant::now();
            let lost: u64 = flows.iter().map(Flow::excused).sum();
            let (percent, count) = (100.0 * progress, done.values().sum::<u64>());
            println!("{percent:3.0}%: {count} disturbances, {lost} lost in restarts; {sample}");
        }
    }

    println!("\nDisturbances");
    for (name, count) in done {
        println!("  {name:<34}{count:>10}");
    }
    let mut failures = traffic::finish(flows, &site);
    failures.extend(growth::judge(&samples));
    if failures.is_empty() {
        println!("\npassed");
        return ExitCode::SUCCESS;
    }
    for failure in failures {
        println!("\nFAILED: {failure}");
    }
    println!(
        "The last disturbance: {}\n{}",
        site.doing,
        site.last_words()
    );
    ExitCode::FAILURE
}
