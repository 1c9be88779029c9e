//! Numbers, addresses and quantities, as people write them.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use ipnet::IpNet;

use crate::text::{Line, Parsed, choose, shown, unknown};

pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMPV6: u8 = 58;
pub const SCTP: u8 = 132;
pub const SECOND: u64 = 1_000_000_000;

/// `what` is a noun, with its article.
pub fn number(word: &str, what: &str, range: RangeInclusive<u32>) -> Parsed<u32> {
    let parsed = match word.strip_prefix("0x").or(word.strip_prefix("0X")) {
        Some(digits) => u32::from_str_radix(digits, 16),
        None => word.parse(),
    };
    let found = parsed.ok().filter(|number| range.contains(number));
    found.ok_or_else(|| {
        let (word, first, last) = (shown(word), range.start(), range.end());
        format!("{word} is not {what}: use a whole number from {first} to {last}")
    })
}

pub fn port(word: &str) -> Parsed<u16> {
    number(word, "a port", 1..=65_535).map(|port| port as u16)
}

/// One number, or two with a dash or a colon between them.
pub fn span(word: &str, what: &str, range: RangeInclusive<u32>) -> Parsed<[u32; 2]> {
    let halves = word.split_once(['-', '\u{2013}', ':']);
    let (first, last) = halves
        .filter(|(first, last)| !first.is_empty() && !last.is_empty())
        .unwrap_or((word, word));
    let (first, last) = (
        number(first, what, range.clone())?,
        number(last, what, range)?,
    );
    if first > last {
        return Err(format!(
            "{} runs backwards: write {last}-{first}",
            shown(word)
        ));
    }
    Ok([first, last])
}

pub fn transport(word: &str) -> Parsed<u8> {
    choose("protocol here", word, &[("tcp", TCP), ("udp", UDP)])
}

pub fn address(word: &str) -> Parsed<IpAddr> {
    let bare = word
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'));
    bare.unwrap_or(word).parse().map_err(|_| {
        let is_padded = word
            .split('.')
            .any(|part| part.len() > 1 && part.starts_with('0'));
        let fix = match is_padded {
            true => "leave out leading zeros, which some programs take for octal",
            false => "write one like 192.0.2.1 or 2001:db8::1",
        };
        format!("{} is not an IP address: {fix}", shown(word))
    })
}

/// An address, with a length or a netmask unless it stands for itself. Host bits may be set.
pub fn loose_prefix(word: &str) -> Parsed<IpNet> {
    let Some((start, length)) = word.split_once('/') else {
        return address(word).map(IpNet::from);
    };
    let start = address(start)?;
    let length = match length.parse() {
        Ok(IpAddr::V4(mask)) if start.is_ipv4() => ipnet::ipv4_mask_to_prefix(mask)
            .map_err(|_| format!("{mask} is not a netmask: give the length, as in /24"))?,
        _ => {
            let longest = IpNet::from(start).max_prefix_len().into();
            number(length, "a prefix's length", 0..=longest)? as u8
        }
    };
    IpNet::new(start, length).map_err(|error| error.to_string())
}

pub fn prefix(word: &str) -> Parsed<IpNet> {
    let prefix = loose_prefix(word)?;
    let (host, network) = (prefix.addr(), prefix.trunc());
    if prefix != network {
        return Err(format!(
            "{prefix} has bits set beyond its length: write {network} for the network, or {host} \
             for the host"
        ));
    }
    Ok(prefix)
}

/// `ADDRESS`, `ADDRESS:PORT` or `ADDRESS port PORT`.
pub fn endpoint(line: &mut Line<'_>) -> Parsed<(IpAddr, Option<u16>)> {
    let word = line.word("an address, such as 192.0.2.1:80")?;
    let has_port =
        word.parse::<SocketAddr>().is_ok() || word.contains("]:") || word.matches(':').count() == 1;
    if let Some((host, number)) = word.rsplit_once(':').filter(|_| has_port) {
        return Ok((address(host)?, Some(port(number)?)));
    }
    let host = address(word)?;
    match line.accept("port") {
        true => Ok((host, Some(port(line.word("a port")?)?))),
        false => Ok((host, None)),
    }
}

/// As it lies in a frame. Groups may be set off by colons, dashes or dots.
pub fn mac(word: &str) -> Parsed<[u16; 3]> {
    let digits = word.replace([':', '-', '.'], "");
    let is_whole = digits.len() == 12 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    match u64::from_str_radix(&digits, 16) {
        Ok(number @ 1..) if is_whole => Ok([32, 16, 0].map(|at| ((number >> at) as u16).to_be())),
        _ => Err(format!(
            "{} is not a MAC address: write one like 02:00:00:00:00:01",
            shown(word)
        )),
    }
}

/// A number, and its unit as written, with or without a space between them. The unit may be empty.
pub fn quantity(line: &mut Line<'_>, example: &str, stops: &[&str]) -> Parsed<(f64, String)> {
    let word = line.word(&format!("an amount, such as `{example}`"))?;
    let (digits, mut unit) = word.split_at(word.find(char::is_alphabetic).unwrap_or(word.len()));
    if digits.contains(',') {
        return Err(format!(
            "the comma in {} can be read two ways: leave it out, or use a point",
            shown(word)
        ));
    }
    let amount = digits.replace('_', "").parse().ok();
    let amount = amount
        .filter(|amount: &f64| amount.is_finite() && *amount > 0.0)
        .ok_or_else(|| {
            format!(
                "{} is not an amount above zero: write `{example}`",
                shown(word)
            )
        })?;
    let is_unit = |next: &str| {
        next.starts_with(char::is_alphabetic)
            && !stops.iter().any(|stop| stop.eq_ignore_ascii_case(next))
    };
    if unit.is_empty() && line.peek().is_some_and(is_unit) {
        unit = line.word("a unit")?;
    }
    Ok((amount, unit.to_owned()))
}

/// Splits k, M, G or T off a unit. Ki, Mi and so on are binary, and so is a lone letter if
/// `is_size`, as in `64M`.
pub fn scale(unit: &str, is_size: bool) -> (f64, &str) {
    let first = unit.bytes().next().map(|byte| byte.to_ascii_lowercase());
    let Some(power) = b"kmgt".iter().position(|&letter| Some(letter) == first) else {
        return (1.0, unit);
    };
    let (base, rest) = match unit[1..].strip_prefix(['i', 'I']) {
        Some(rest) => (1024_f64, rest),
        None if is_size && unit.len() == 1 => (1024.0, ""),
        None => (1000.0, &unit[1..]),
    };
    (base.powi(power as i32 + 1), rest)
}

/// In bytes.
pub fn size(line: &mut Line<'_>) -> Parsed<f64> {
    let (amount, unit) = quantity(line, "64 KiB", &[])?;
    let (factor, rest) = scale(&unit, true);
    match rest.to_lowercase().as_str() {
        "" | "b" | "byte" | "bytes" => Ok(amount * factor),
        _ => Err(unknown(
            "unit",
            &unit,
            &["B", "kB", "KiB", "MB", "MiB", "GB", "GiB"],
        )),
    }
}

/// A number of `things`, such as `500k`.
pub fn count(line: &mut Line<'_>, things: &str) -> Parsed<f64> {
    let (amount, unit) = quantity(line, "100", &[things])?;
    line.accept(things);
    match scale(&unit, false) {
        (factor, "") => Ok((amount * factor).ceil()),
        _ => Err(unknown("unit", &unit, &["k", "M", things])),
    }
}

/// In nanoseconds.
pub fn duration(line: &mut Line<'_>) -> Parsed<u64> {
    let (amount, unit) = quantity(line, "30 s", &[])?;
    let seconds = match unit.to_lowercase().as_str() {
        "" => {
            return Err(format!(
                "{amount} needs a unit: write `{amount} s` for seconds"
            ));
        }
        "us" | "\u{b5}s" => 1e-6,
        "ms" | "msec" | "millisecond" | "milliseconds" => 1e-3,
        "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hr" | "hour" | "hours" => 3600.0,
        "d" | "day" | "days" => 86_400.0,
        _ => {
            return Err(unknown(
                "unit of time",
                &unit,
                &["us", "ms", "s", "min", "h", "d"],
            ));
        }
    };
    match amount * seconds {
        total @ 1e-6..=31_536_000.0 => Ok((total * SECOND as f64).round() as u64),
        _ => Err("this time is out of range: use one from 1 us to 365 d".into()),
    }
}
