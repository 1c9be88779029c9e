//! Takes turns at the work of admitting and compiling.
//!
//! Each asker has one job at a time, and jobs start in the order asked. A few run at once, so one
//! slow upload delays nobody, and memory stays bounded.

use std::sync::{Arc, Condvar, Mutex, PoisonError};

use crate::lock;

const AT_ONCE: usize = 4;

#[derive(Default)]
pub struct Turns {
    /// The askers that are running, and after them those that wait.
    queue: Mutex<Vec<usize>>,
    changed: Condvar,
}

pub struct Turn(Arc<Turns>, usize);

impl Turns {
    pub fn wait(self: &Arc<Self>, asker: usize) -> Turn {
        let queue = self
            .changed
            .wait_while(lock(&self.queue), |queue| queue.contains(&asker));
        let mut queue = queue.unwrap_or_else(PoisonError::into_inner);
        queue.push(asker);
        drop(self.changed.wait_while(queue, |queue| {
            !queue.iter().take(AT_ONCE).any(|&first| first == asker)
        }));
        Turn(self.clone(), asker)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        lock(&self.0.queue).retain(|&asker| asker != self.1);
        self.0.changed.notify_all();
    }
}
