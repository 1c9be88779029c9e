//! The policer's rules.

use crate::layout::{INSIDE, Limit, Limits, OUTSIDE, POLICER_TICKS};
use crate::settings::BOTH_SIDES;
use crate::text::{self, Line, Parsed, shown, unknown};
use crate::values::{self, SECOND};
use crate::{Configured, Error, Table};

/// A bucket must hold a whole frame, or none would ever pass.
const FRAME: f64 = 1514.0;
const JUMBO_FRAME: f64 = 9216.0;
const DEFAULT_BURST_SECONDS: f64 = 0.1;
const MAX_BURST_SECONDS: f64 = 86_400.0;

#[derive(Clone, Copy, PartialEq)]
enum Unit {
    Bytes,
    Packets,
}

/// In bytes or packets a second.
fn rate(line: &mut Line<'_>) -> Parsed<(f64, Unit)> {
    let (amount, written) = values::quantity(line, "10 Mbit/s", &["burst"])?;
    let (factor, rest) = values::scale(&written, false);
    let lower = rest.to_lowercase();
    let mut endings = ["/s", "/sec", "/second", "ps"].into_iter();
    let stem = endings.find_map(|ending| lower.strip_suffix(ending));
    let (each, unit) = match stem.unwrap_or(&lower) {
        "bit" | "bits" => (0.125, Unit::Bytes),
        "byte" | "bytes" => (1.0, Unit::Bytes),
        "b" if rest.starts_with('b') => (0.125, Unit::Bytes),
        // In capitals throughout, `MBPS` could have been either.
        "b" if !rest.contains('S') => (1.0, Unit::Bytes),
        "p" | "pkt" | "packet" | "packets" => (1.0, Unit::Packets),
        "" | "b" => {
            let written = shown(&format!("{amount} {written}"));
            return Err(format!(
                "{written} could be bits or bytes: use Mbit/s, MB/s or pps"
            ));
        }
        _ => {
            let units = [
                "kbit/s", "Mbit/s", "Gbit/s", "kB/s", "MB/s", "pps", "kpps", "Mpps",
            ];
            return Err(unknown("unit", &written, &units));
        }
    };
    match (amount * factor * each, unit) {
        (rate @ 125.0..=1.25e11, Unit::Bytes) | (rate @ 1.0..=1e9, Unit::Packets) => {
            Ok((rate, unit))
        }
        (_, Unit::Bytes) => Err("this rate is out of range: use 1 kbit/s to 1 Tbit/s".into()),
        (_, Unit::Packets) => Err("this rate is out of range: use 1 pps to 1 Gpps".into()),
    }
}

/// `RATE [burst AMOUNT]`
fn limit(line: &mut Line<'_>) -> Parsed<(Limit, Unit)> {
    let (rate, unit) = rate(line)?;
    let has_burst = line.peek().is_some() && line.keyword(&["burst"]).map(|_| true)?;
    let burst = match (has_burst, unit) {
        (true, Unit::Bytes) => values::size(line)?,
        (true, Unit::Packets) => values::count(line, "packets")?,
        (false, Unit::Bytes) => (rate * DEFAULT_BURST_SECONDS).max(JUMBO_FRAME),
        (false, Unit::Packets) => (rate * DEFAULT_BURST_SECONDS).ceil(),
    };
    if unit == Unit::Bytes && burst < FRAME {
        return Err(format!(
            "a burst of {burst} bytes holds no full frame: use {FRAME} or more"
        ));
    }
    if burst / rate > MAX_BURST_SECONDS {
        return Err("this burst would take more than a day to earn: make it smaller".into());
    }
    let ticks = (SECOND * u64::from(POLICER_TICKS)) as f64 / rate;
    // A packet's cost is rounded up to a tick, so the depth leaves room for that.
    let depth = match unit {
        Unit::Bytes => burst * ticks + (burst / 64.0).min(ticks),
        Unit::Packets => burst * ticks.ceil(),
    };
    let limit = Limit {
        price: (ticks * 65_536.0) as u64,
        depth: depth.ceil() as u64,
    };
    Ok((limit, unit))
}

pub fn configure(rules: &str) -> Result<Configured, Error> {
    let mut limits = [Limits::default(); 2];
    text::read(rules, |line| {
        line.keyword(&["limit"])?;
        let sides = match line.peek() {
            Some(word) if word.starts_with(char::is_alphabetic) => crate::settings::sides(line)?,
            _ => BOTH_SIDES,
        };
        let (limit, unit) = limit(line)?;
        for (side, limits) in [OUTSIDE, INSIDE].into_iter().zip(&mut limits) {
            let place = match unit {
                Unit::Bytes => &mut limits.bytes,
                Unit::Packets => &mut limits.packets,
            };
            if sides & side != 0 && std::mem::replace(place, limit).price != 0 {
                return Err("this direction already has a limit of this kind: remove one".into());
            }
        }
        Ok(())
    })?;
    if limits == [Limits::default(); 2] {
        return Err(Error::whole(
            "the policer has no limit: add a line like `limit 10 Mbit/s`",
        ));
    }
    let tables = vec![Table::array("limits", limits), Table::empty("buckets")];
    Ok(Configured::new("policer", tables))
}
