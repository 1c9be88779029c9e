//! The firewall: `parse` reads the rules, and `trees` arranges them for `xdp/classifier.h`.

mod cut;
mod parse;
mod rule;
mod trees;

use self::rule::Rule;
use self::trees::Forest;
use crate::layout::FirewallSettings;
use crate::layout::sizes::FIREWALL;
use crate::{Configured, Error, Table, settings};

pub fn configure(text: &str) -> Result<Configured, Error> {
    let policy = parse::parse(text)?;
    let forest = Forest::grow(&policy.rules).ok_or_else(|| {
        Error::whole(
            "too many rules overlap in every field for the cost of a packet to stay bounded: \
             narrow their addresses, or share them between two firewalls",
        )
    })?;
    let [rules4, rules6] = &policy.rules;
    let mut tables = vec![
        Table::paged("trees", &forest.words),
        Table::array("rules4", rules4.iter().map(Rule::for_ipv4)),
        Table::array("rules6", rules6.iter().map(Rule::for_ipv6)),
    ];
    let settings = FirewallSettings {
        timeouts: policy.tracking.timeouts(),
        generation: settings::generation(&tables),
        passes_by_default: policy.passes_by_default.into(),
        roots4: forest.roots[0],
        roots6: forest.roots[1],
    };
    tables.push(Table::array("settings", [settings]));
    let fits = |&(rules, words): &(usize, usize)| {
        rules4.len().max(rules6.len()) <= rules && forest.words.len() <= words
    };
    let (class, _) = FIREWALL.into_iter().find(fits).unwrap_or(FIREWALL[2]);
    let object = match policy.is_stateful {
        true => format!("firewall-{class}-{}", policy.tracking.flows()),
        false => format!("firewall-{class}"),
    };
    Ok(Configured::new(&object, tables))
}
