//! Chains: a graph, with the functions that it names, ready for a tenant's lanes.

mod graph;

use std::sync::Arc;

use weft_dataplane::Node;

pub use self::graph::{EXITS, Graph, Step};
use crate::compiler::{Asker, Chained, Compiler};
use crate::host::Loaded;

#[derive(Clone, Default)]
pub struct Wiring {
    pub steps: Vec<Step>,
    pub nodes: Vec<Node>,
    joint: Option<Arc<Chained>>,
}

/// Who has a chain compiled as one, and for which tenant.
pub type Joiner<'j> = (&'j Arc<Compiler>, Asker, &'j str);

impl Wiring {
    /// A name for which `find` has no function passes everything.
    pub fn new<'l>(
        graph: &Graph,
        find: impl Fn(&str) -> Option<&'l Loaded>,
        joiner: Option<Joiner<'_>>,
    ) -> Self {
        let steps = graph.steps(&|name| find(name).is_some());
        let found: Vec<_> = steps
            .iter()
            .filter_map(|(name, hops)| Some((find(name)?, *hops)))
            .collect();
        let links: Vec<_> = found
            .iter()
            .map(|(loaded, hops)| (loaded.built.clone(), *hops))
            .collect();
        let joint =
            joiner.and_then(|(compiler, asker, tenant)| compiler.join(asker, tenant, &links));
        let node = |(index, &(loaded, hops)): (usize, &(&Loaded, _))| Node {
            code: loaded.built.code.clone(),
            maps: loaded.maps.clone(),
            hops,
            joint: joint
                .as_ref()
                .filter(|_| index == 0)
                .map(|joint| joint.code.clone()),
        };
        Self {
            nodes: found.iter().enumerate().map(node).collect(),
            steps,
            joint,
        }
    }

    /// True once a packet crosses the chain in one image.
    pub fn is_joint(&self) -> bool {
        self.joint
            .as_ref()
            .map_or(self.steps.len() <= 1, |joint| joint.code.is_complete())
    }
}
