//! Reads the firewall's own format, and ClassBench's.

use ipnet::IpNet;

use super::rule::{DESTINATION_PORT, FRAGMENT, ICMP_TYPE, PROTOCOL, Rule, SIDE, SOURCE_PORT, Span};
use crate::Error;
use crate::layout::sizes::FIREWALL;
use crate::layout::{INSIDE, OUTSIDE};
use crate::settings::Tracking;
use crate::text::{self, Line, Parsed, choose, once, shown, unknown};
use crate::values::{self, ICMP, ICMPV6, SCTP, TCP, UDP};

/// Of each IP version. The default takes one more place.
const MAX_RULES: usize = FIREWALL[2].0 - 1;

const ACTIONS: [(&str, bool); 7] = [
    ("pass", true),
    ("drop", false),
    ("allow", true),
    ("accept", true),
    ("permit", true),
    ("deny", false),
    ("block", false),
];
const PROTOCOLS: [(&str, u8); 8] = [
    ("tcp", TCP),
    ("udp", UDP),
    ("sctp", SCTP),
    ("icmp", ICMP),
    ("icmpv6", ICMPV6),
    ("gre", 47),
    ("esp", 50),
    ("ah", 51),
];
const CLAUSES: [&str; 11] = [
    "in",
    "out",
    "ipv4",
    "ipv6",
    "proto",
    "from",
    "to",
    "port",
    "type",
    "fragments",
    "any",
];

#[derive(Default)]
pub struct Policy {
    /// For IPv4 and for IPv6. Each list ends with a rule that matches everything.
    pub rules: [Vec<Rule>; 2],
    pub passes_by_default: bool,
    pub is_stateful: bool,
    pub tracking: Tracking,
}

/// One line's conditions. It stands for a rule for each choice from its lists.
#[derive(Default)]
struct Conditions {
    side: Option<u32>,
    is_ipv6: Option<bool>,
    protocols: Option<Vec<u8>>,
    /// For the source and for the destination. An empty list is `any`.
    prefixes: [Option<Vec<IpNet>>; 2],
    ports: [Option<Vec<Span>>; 2],
    types: Option<Vec<Span>>,
    fragments: bool,
}

fn protocol(word: &str) -> Parsed<u8> {
    match word.starts_with(|letter: char| letter.is_ascii_digit()) {
        true => values::number(word, "a protocol", 0..=255).map(|number| number as u8),
        false => choose("protocol", word, &PROTOCOLS),
    }
}

fn ports(line: &mut Line<'_>) -> Parsed<Vec<Span>> {
    line.list("a port or a range, such as 1024-65535", |word| match word {
        _ if word.eq_ignore_ascii_case("any") => Ok([0, 65_535]),
        _ => values::span(word, "a port", 0..=65_535),
    })
}

impl Conditions {
    /// What follows `from` or `to`.
    fn read_end(&mut self, line: &mut Line<'_>, end: usize) -> Parsed<()> {
        let is_port = |word: &str| word.eq_ignore_ascii_case("port");
        let prefixes = match line.peek().is_some_and(is_port) || line.accept("any") {
            true => Vec::new(),
            false => line.list("an address, a prefix or `any`", values::prefix)?,
        };
        once(&mut self.prefixes[end], ["from", "to"][end], prefixes)?;
        match line.accept("port") {
            true => once(&mut self.ports[end], "port", ports(line)?),
            false => Ok(()),
        }
    }

    fn read(line: &mut Line<'_>) -> Parsed<Self> {
        let mut all = Self::default();
        while let Some(word) = line.peek() {
            let first = word.split(',').next().unwrap_or(word);
            if choose("protocol", first, &PROTOCOLS).is_ok() || line.accept("proto") {
                once(
                    &mut all.protocols,
                    "proto",
                    line.list("a protocol", protocol)?,
                )?;
                continue;
            }
            let Some(clause) = CLAUSES.into_iter().find(|clause| line.accept(clause)) else {
                if values::loose_prefix(first).is_ok() {
                    return Err(format!(
                        "say which end {} is: put `from` or `to` first",
                        shown(word)
                    ));
                }
                let words = [&CLAUSES[..], &PROTOCOLS.map(|(name, _)| name)].concat();
                return Err(unknown("word here", first, &words));
            };
            match clause {
                "in" => once(&mut all.side, "in` or `out", OUTSIDE)?,
                "out" => once(&mut all.side, "in` or `out", INSIDE)?,
                "ipv4" | "ipv6" => once(&mut all.is_ipv6, "ipv4` or `ipv6", clause == "ipv6")?,
                "from" => all.read_end(line, 0)?,
                "to" => all.read_end(line, 1)?,
                "port" => once(&mut all.ports[1], "port", ports(line)?)?,
                "type" => {
                    let span = |word: &str| values::span(word, "an ICMP type", 0..=255);
                    once(&mut all.types, "type", line.list("an ICMP type", span)?)?;
                }
                "fragments" => all.fragments = true,
                _ => {}
            }
        }
        all.check()
    }

    fn check(mut self) -> Parsed<Self> {
        let has_ports = self.ports.iter().any(Option::is_some);
        if has_ports {
            let protocols = self.protocols.get_or_insert(vec![TCP, UDP]);
            if !protocols.iter().all(|one| [TCP, UDP, SCTP].contains(one)) {
                return Err("only tcp, udp and sctp have ports: remove `port`".into());
            }
        }
        let is_icmp = |all: &Vec<u8>| all.iter().all(|one| [ICMP, ICMPV6].contains(one));
        if self.types.is_some() && !self.protocols.as_ref().is_some_and(is_icmp) {
            return Err("only ICMP has types: use `icmp` or `icmpv6`, or remove `type`".into());
        }
        if self.fragments && (has_ports || self.types.is_some()) {
            return Err("later fragments have no port or type: remove it, or `fragments`".into());
        }
        Ok(self)
    }

    /// The rules for one IP version, unless there would be more than `room`.
    fn expand(&self, passes: bool, is_ipv6: bool, room: usize) -> Option<Vec<Rule>> {
        let mut start = Rule::any(passes);
        if let Some(side) = self.side {
            start.spans[SIDE] = [side; 2];
        }
        if self.fragments || self.types.is_some() || self.ports.iter().any(Option::is_some) {
            start.spans[FRAGMENT] = [self.fragments.into(); 2];
        }
        let mut rules = vec![start; usize::from(self.is_ipv6 != Some(!is_ipv6))];
        for (end, prefixes) in self.prefixes.iter().enumerate() {
            let Some(prefixes) = prefixes.as_ref().filter(|list| !list.is_empty()) else {
                continue;
            };
            let mut own = prefixes.clone();
            own.retain(|prefix| prefix.addr().is_ipv6() == is_ipv6);
            rules = multiply(&rules, &own, room, |rule, prefix| {
                rule.set_prefix(end, prefix)
            })?;
        }
        let other_icmp = if is_ipv6 { ICMP } else { ICMPV6 };
        let protocols = self.protocols.as_ref().map(|protocols| {
            let own = protocols.iter().filter(|&&protocol| protocol != other_icmp);
            own.map(|&protocol| [protocol.into(); 2]).collect()
        });
        let lists = [
            (PROTOCOL, &protocols),
            (SOURCE_PORT, &self.ports[0]),
            (DESTINATION_PORT, &self.ports[1]),
            (ICMP_TYPE, &self.types),
        ];
        for (field, spans) in lists {
            if let Some(spans) = spans {
                rules = multiply(&rules, spans, room, |rule, span| rule.spans[field] = span)?;
            }
        }
        (rules.len() <= room).then_some(rules)
    }
}

/// Each of `rules` with each of `choices`, unless that makes more than `room`.
fn multiply<T: Copy>(
    rules: &[Rule],
    choices: &[T],
    room: usize,
    set: impl Fn(&mut Rule, T),
) -> Option<Vec<Rule>> {
    let with = |mut rule: Rule, choice: T| {
        set(&mut rule, choice);
        rule
    };
    let all = rules
        .iter()
        .flat_map(|&rule| choices.iter().map(move |&choice| with(rule, choice)));
    (rules.len() * choices.len() <= room.max(1)).then(|| all.collect())
}

/// `@SOURCE DESTINATION LOW : HIGH LOW : HIGH PROTOCOL/MASK [FLAGS/MASK] [ACTION]`
fn classbench(line: &mut Line<'_>) -> Parsed<(Conditions, bool)> {
    let mut all = Conditions::default();
    line.accept("@");
    for prefixes in &mut all.prefixes {
        let word = line.word("a prefix")?.trim_start_matches('@');
        *prefixes = Some(vec![values::loose_prefix(word)?]);
    }
    for ports in &mut all.ports {
        let range = line.range("a range of ports, such as `0 : 65535`")?;
        let span = values::span(&range, "a port", 0..=65_535)?;
        *ports = (span != [0, 65_535]).then(|| vec![span]);
    }
    let word = line.word("a protocol and its mask, such as 0x06/0xFF")?;
    let (number, mask) = word.split_once('/').unwrap_or((word, "0xFF"));
    all.protocols = match (protocol(number)?, values::number(mask, "a mask", 0..=255)?) {
        (_, 0) => None,
        (protocol, 255) => Some(vec![protocol]),
        _ => {
            return Err(format!(
                "{} masks part of a protocol: use 0xFF or 0x00",
                shown(word)
            ));
        }
    };
    if line.peek().is_some_and(|word| word.contains('/')) {
        for half in line.word("flags")?.splitn(2, '/') {
            values::number(half, "a word of flags", 0..=65_535)?;
        }
    }
    // ClassBench's IPv6 rules give ICMP the number that it has in IPv4.
    if all.protocols == Some(vec![ICMP]) {
        all.protocols = Some(vec![ICMP, ICMPV6]);
    }
    let passes = line.peek().is_none() || action(line)?;
    Ok((all, passes))
}

fn action(line: &mut Line<'_>) -> Parsed<bool> {
    choose("action", line.word("`pass` or `drop`")?, &ACTIONS)
}

impl Policy {
    fn add(&mut self, conditions: &Conditions, passes: bool) -> Parsed<()> {
        let mut added = 0;
        for (rules, is_ipv6) in self.rules.iter_mut().zip([false, true]) {
            let new = conditions.expand(passes, is_ipv6, MAX_RULES - rules.len());
            let new = new.ok_or_else(|| {
                format!("there are too many rules, with lists written out: keep to {MAX_RULES}")
            })?;
            added += new.len();
            rules.extend(new);
        }
        let mixed = "this rule mixes IPv4 and IPv6, so it matches nothing: write one for each";
        (added > 0).then_some(()).ok_or_else(|| mixed.into())
    }
}

pub fn parse(rules: &str) -> Result<Policy, Error> {
    let (mut policy, mut default) = (Policy::default(), None);
    let settings = ["default", "stateful", "timeout", "flows"];
    let keywords = [&ACTIONS.map(|(name, _)| name)[..], &settings].concat();
    text::read(rules, |line| {
        if line.peek().is_some_and(|word| word.starts_with('@')) {
            let (conditions, passes) = classbench(line)?;
            return policy.add(&conditions, passes);
        }
        match line.keyword(&keywords)? {
            "default" => once(&mut default, "default", action(line)?),
            "stateful" => {
                policy.is_stateful = true;
                Ok(())
            }
            "timeout" => policy.tracking.read_timeout(line),
            "flows" => policy.tracking.read_flows(line),
            word => policy.add(&Conditions::read(line)?, choose("action", word, &ACTIONS)?),
        }
    })?;
    if !policy.is_stateful && policy.tracking != Tracking::default() {
        return Err(Error::whole(
            "`timeout` and `flows` need state: add the line `stateful`",
        ));
    }
    if default.is_none() && policy.rules.iter().all(Vec::is_empty) {
        let message =
            "the firewall has no rule: add one like `pass tcp port 22`, or `default drop`";
        return Err(Error::whole(message));
    }
    policy.passes_by_default = default.unwrap_or(false);
    for rules in &mut policy.rules {
        rules.push(Rule::any(policy.passes_by_default));
    }
    Ok(policy)
}
