//! Quantities as people write them: `64M`, `64 MiB`, `2.5 Gbit/s`, `50%`.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Deserialize)]
#[serde(untagged, expecting = "a number, or a number and its unit in quotes")]
enum Written {
    Number(f64),
    Text(String),
}

/// The number, times its unit. Units are in lower case, and "" is that of a bare number.
fn read<'de, D: Deserializer<'de>>(
    from: D,
    unit: impl Fn(&str) -> Option<f64>,
    advice: &str,
) -> Result<f64, D::Error> {
    let text = match Written::deserialize(from)? {
        Written::Number(number) => number.to_string(),
        Written::Text(text) => text,
    };
    let at = text
        .find(|c: char| c.is_alphabetic() || c == '%')
        .unwrap_or(text.len());
    let (number, name) = text.split_at(at);
    let number = number.trim().replace('_', "").parse::<f64>().ok();
    let value = number
        .zip(unit(&name.trim().to_lowercase()))
        .map(|(number, unit)| number * unit);
    value
        .filter(|value| *value >= 0.0)
        .ok_or_else(|| Error::custom(format!("{text:?} is not {advice}")))
}

/// The power of the prefix that `unit` starts with, and the rest of it.
fn prefix(unit: &str) -> (i32, &str) {
    let mut prefixes = (1..).zip(['k', 'm', 'g', 't']);
    prefixes
        .find_map(|(power, letter)| Some((power, unit.strip_prefix(letter)?)))
        .unwrap_or((0, unit))
}

/// A size in whole MiB, which a bare number already is.
pub fn mebibytes<'de, D: Deserializer<'de>>(from: D) -> Result<usize, D::Error> {
    let unit = |name: &str| match prefix(name) {
        (0, "") => Some(1.0),
        (power @ 1.., "" | "b" | "i" | "ib") => Some(1024_f64.powi(power - 2)),
        _ => None,
    };
    let size = read(from, unit, "a size: write, for example, 64 or \"64 MiB\"")?;
    match size.fract() == 0.0 {
        true => Ok(size as usize),
        false => Err(Error::custom(format!(
            "{size} MiB is not a whole number of MiB: round it"
        ))),
    }
}

/// Bits per second.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate(pub u64);

impl<'de> Deserialize<'de> for Rate {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        // `MB/s` and `Mb/s` differ only in case, so neither is guessed at.
        let unit = |name: &str| match prefix(name) {
            (power, "" | "bit" | "bit/s" | "bits/s" | "bps") => Some(1000_f64.powi(power)),
            _ => None,
        };
        let bits = read(
            from,
            unit,
            "a rate in bits: write, for example, \"100 Mbit/s\"",
        )?;
        Ok(Self(bits.round() as u64))
    }
}

impl Serialize for Rate {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&format_args!("{} Mbit/s", self.0 as f64 / 1e6))
    }
}

/// Of one core.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Percent(pub f64);

impl<'de> Deserialize<'de> for Percent {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let unit = |name: &str| (name == "%").then_some(1.0);
        read(
            from,
            unit,
            "a share of one core: write, for example, \"25%\"",
        )
        .map(Self)
    }
}

impl Serialize for Percent {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&format_args!("{}%", self.0))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_spelling_has_its_value_and_doubtful_ones_are_refused() {
        for size in [
            json!(64),
            json!("64"),
            json!("64M"),
            json!("64 MiB"),
            json!("64mb"),
            json!("65536 KiB"),
            json!("0.0625G"),
        ] {
            assert_eq!(mebibytes(&size).unwrap(), 64, "{size}");
        }
        for size in [
            json!("64 bytes"),
            json!("1.5"),
            json!(-1),
            json!("M"),
            json!("1e9"),
            json!(true),
        ] {
            assert!(mebibytes(&size).is_err(), "{size}");
        }
        for rate in [
            json!("2.5 Gbit/s"),
            json!("2500M"),
            json!("2.5gbps"),
            json!(2_500_000_000_u64),
        ] {
            assert_eq!(
                Rate::deserialize(&rate).unwrap(),
                Rate(2_500_000_000),
                "{rate}"
            );
        }
        assert!(Rate::deserialize(json!("10 MB/s")).is_err());
        assert_eq!(
            Rate::deserialize(json!(Rate(64_001))).unwrap(),
            Rate(64_001)
        );
        assert_eq!(
            Percent::deserialize(json!("12.5 %")).unwrap(),
            Percent(12.5)
        );
        assert!(Percent::deserialize(json!(0.5)).is_err());
    }
}
