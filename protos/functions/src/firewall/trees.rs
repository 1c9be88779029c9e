//! Builds the decision trees that `xdp/classifier.h` walks.
//!
//! A cut copies every rule that is wide in its field. So, as in CutSplit (Li et al., INFOCOM 2018),
//! rules are first shared among trees: for a narrow source, a narrow destination, and neither.

use std::collections::HashMap;

use super::cut::{Cut, LEAF};
use super::rule::Rule;
use crate::layout::sizes::FIREWALL;
use crate::layout::{FIREWALL_DEPTH, FIREWALL_LEAVES, FIREWALL_TREES};

const TREES: usize = FIREWALL_TREES as usize;
const MAX_WORDS: usize = FIREWALL[2].1;
/// The copies of rules that one try may make, which bounds its time.
const MAX_COPIES: usize = 1 << 19;
/// How many times its rules the children of a node may hold, on the first try.
const GROWTH: usize = 8;
/// How many of a node's first rules are tried as covers for the later ones.
const COVERS: usize = 32;

/// What is left of a rule within a node, and its ticket.
type Piece = (Rule, u16);

pub struct Forest {
    pub words: Vec<u32>,
    /// For IPv4 and for IPv6. Zeros come last.
    pub roots: [[u32; TREES]; 2],
}

struct Builder {
    words: Vec<u32>,
    /// The place of the leaf that starts each list of tickets, counted in leaves.
    leaves: HashMap<Vec<u16>, u32>,
    /// The ticket of the default, which fills spare places.
    filler: u16,
    /// How many times its rules the children of a node may hold.
    growth: usize,
    copies: usize,
}

/// True if one cut leaves no more rules in any child than a leaf holds, as with a list of ports.
fn one_cut_suffices(rules: &[Rule]) -> bool {
    let cut = (rules.len() > LEAF).then(|| Cut::best(rules.iter(), GROWTH * rules.len()));
    cut.is_none_or(|cut| {
        cut.is_some_and(|cut| {
            let mut counts = vec![0; cut.children()];
            let pieces = rules.iter().flat_map(|rule| cut.pieces(rule));
            pieces.for_each(|(child, _)| counts[child] += 1);
            counts.iter().all(|&count| count <= LEAF)
        })
    })
}

/// The tree for each rule. A prefix is wide if many others start within it.
fn by_shape(rules: &[Rule], is_ipv6: bool) -> Vec<usize> {
    // The last is the default, which is in no tree.
    if one_cut_suffices(&rules[..rules.len() - 1]) {
        return vec![0; rules.len()];
    }
    let within = |starts: &[u128], [first, last]: [u128; 2]| {
        starts.partition_point(|&start| start <= last)
            - starts.partition_point(|&start| start < first)
    };
    let ends = [0, 1].map(|end| {
        let ranges: Vec<_> = rules
            .iter()
            .map(|rule| rule.addresses(end, is_ipv6))
            .collect();
        let mut starts: Vec<_> = ranges.iter().map(|range| range[0]).collect();
        starts.sort_unstable();
        let mut distinct = starts.clone();
        distinct.dedup();
        let crowd = |&range: &[u128; 2]| {
            let is_narrow = within(&distinct, range) <= (distinct.len() / 16).max(1);
            (!is_narrow, within(&starts, range))
        };
        ranges.iter().map(crowd).collect::<Vec<_>>()
    });
    let tree =
        |(source, destination): (&(bool, usize), &(bool, usize))| match source.min(destination) {
            (true, _) => 2,
            _ => usize::from(destination < source),
        };
    ends[0].iter().zip(&ends[1]).map(tree).collect()
}

/// Drops the rules that can never be the first to match.
fn uncovered(pieces: impl IntoIterator<Item = Piece>) -> Vec<Piece> {
    let mut kept: Vec<Piece> = Vec::new();
    for piece in pieces {
        let mut covers = kept.iter().take(COVERS).chain(kept.last());
        if !covers.any(|cover| cover.0.contains(&piece.0)) {
            kept.push(piece);
        }
    }
    kept
}

impl Builder {
    fn allocate(&mut self, count: usize) -> Option<usize> {
        let start = self.words.len();
        self.words.resize((start + count).next_multiple_of(4), 0);
        (self.words.len() <= MAX_WORDS).then_some(start)
    }

    /// Lays out a row of leaves, and returns the place of the first.
    fn row(&mut self, tickets: &[u16]) -> Option<u32> {
        if let Some(&place) = self.leaves.get(tickets) {
            return Some(place);
        }
        let count = tickets.len().div_ceil(LEAF).max(1);
        if count > FIREWALL_LEAVES as usize {
            return None;
        }
        let start = self.allocate(4 * count)?;
        for leaf in 0..count {
            let at = start + 4 * leaf;
            let ticket = |index| tickets.get(LEAF * leaf + index).copied();
            let pair = |index| {
                let [low, high] = [index, index + 1].map(|at| ticket(at).unwrap_or(self.filler));
                u32::from(high) << 16 | u32::from(low)
            };
            let next = ticket(LEAF).map(|first| u32::from(first / 2) << 17 | (at / 4 + 1) as u32);
            let words = [
                (at as u32) << 13,
                pair(0),
                pair(2),
                next.unwrap_or(u32::MAX),
            ];
            self.words[at..at + 4].copy_from_slice(&words);
        }
        self.leaves.insert(tickets.to_vec(), start as u32 / 4);
        Some(start as u32 / 4)
    }

    /// Returns the word that stands for the node.
    fn node(&mut self, pieces: &[Piece], depth: u32) -> Option<u32> {
        let rules = pieces.iter().map(|piece| &piece.0);
        let may_cut = pieces.len() > LEAF && depth < FIREWALL_DEPTH;
        let cut = may_cut.then(|| Cut::best(rules, self.growth * pieces.len()));
        let Some(cut) = cut.flatten() else {
            let tickets: Vec<_> = pieces.iter().map(|piece| piece.1).collect();
            return Some(self.row(&tickets)? << 15);
        };
        let mut children = vec![Vec::new(); cut.children()];
        for (rule, ticket) in pieces {
            for (child, piece) in cut.pieces(rule) {
                children[child].push((piece, *ticket));
            }
        }
        let start = self.allocate(cut.children())?;
        for (index, child) in children.into_iter().enumerate() {
            self.copies += if depth + 1 < FIREWALL_DEPTH {
                child.len()
            } else {
                0
            };
            if self.copies > MAX_COPIES {
                return None;
            }
            self.words[start + index] = self.node(&uncovered(child), depth + 1)?;
        }
        Some((start as u32) << 13 | cut.width << 9 | cut.place())
    }

    fn roots(&mut self, rules: &[Rule], trees: &[usize]) -> Option<[u32; TREES]> {
        let ticket = |number: usize| 2 * number as u16 + u16::from(rules[number].passes);
        let last = rules.len() - 1;
        self.filler = ticket(last);
        self.leaves.clear();
        let mut roots = Vec::new();
        for tree in 0..TREES {
            let own = (0..last).filter(|&number| trees[number] == tree);
            let pieces = uncovered(own.map(|number| (rules[number], ticket(number))));
            if !pieces.is_empty() {
                roots.push(self.node(&pieces, 0)?);
            }
        }
        roots.resize(TREES, 0);
        roots.try_into().ok()
    }
}

impl Forest {
    /// Nothing if the rules cannot be made to fit. Each list ends with its default.
    pub fn grow(rules: &[Vec<Rule>; 2]) -> Option<Self> {
        let shaped = [by_shape(&rules[0], false), by_shape(&rules[1], true)];
        // If no field is narrow, even shares at least keep each row of leaves short.
        let dealt = rules
            .each_ref()
            .map(|rules| Vec::from_iter((0..rules.len()).map(|at| at % TREES)));
        let tries = [(&shaped, GROWTH), (&shaped, 3), (&dealt, 4), (&dealt, 2)];
        tries.into_iter().find_map(|(trees, growth)| {
            let mut builder = Builder {
                // No node may be zero, so nothing starts there.
                words: vec![0; 4],
                leaves: HashMap::new(),
                filler: 0,
                growth,
                copies: 0,
            };
            let roots = [
                builder.roots(&rules[0], &trees[0])?,
                builder.roots(&rules[1], &trees[1])?,
            ];
            Some(Self {
                words: builder.words,
                roots,
            })
        })
    }
}
