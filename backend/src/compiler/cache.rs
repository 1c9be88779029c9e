//! The images in memory. Each asker has a share of its own, so none can push out another's.

use std::sync::{Arc, Mutex};

use super::{Asker, Built};
use crate::lock;

/// How many images are kept for each tenant that is not running them.
pub const KEPT: usize = 8;
/// And how many for the registry.
pub const KEPT_FOR_REGISTRY: usize = 256;

/// The most recently used last.
#[derive(Default)]
pub struct Cache(Mutex<Vec<(Asker, Arc<Built>)>>);

impl Cache {
    pub fn find(&self, asker: Asker, suits: impl Fn(&Built) -> bool) -> Option<Arc<Built>> {
        let built = lock(&self.0)
            .iter()
            .find(|(_, built)| suits(built))?
            .1
            .clone();
        self.remember(asker, &built);
        Some(built)
    }

    pub fn remember(&self, asker: Asker, built: &Arc<Built>) {
        let mut cache = lock(&self.0);
        cache.retain(|(owner, other)| *owner != asker || !Arc::ptr_eq(other, built));
        cache.push((asker, built.clone()));
        let own: Vec<_> = (0..cache.len())
            .filter(|&index| cache[index].0 == asker)
            .collect();
        let most = match asker {
            Asker::Registry => KEPT_FOR_REGISTRY,
            _ => KEPT,
        };
        if own.len() > most {
            cache.remove(own[0]);
        }
    }
}
