//! Another thread's hold on a worker.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use crate::sleep::Alarm;
use crate::worker::Worker;

pub type Job = Box<dyn FnOnce(&mut Worker) + Send>;

#[derive(Clone)]
pub struct Remote {
    jobs: SyncSender<Job>,
    pub alarm: Arc<Alarm>,
}

impl Remote {
    pub fn new(alarm: Arc<Alarm>) -> (Self, Receiver<Job>) {
        let (jobs, inbox) = sync_channel(1024);
        (Self { jobs, alarm }, inbox)
    }

    /// Runs `job` on the worker, between bursts, and waits for it. A job hands back whatever it
    /// replaces, so that the freeing is not done there. Nothing if the worker has stopped.
    pub fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Worker) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, result) = sync_channel(1);
        self.jobs
            .send(Box::new(move |worker| _ = reply.send(job(worker))))
            .ok()?;
        self.alarm.announce_job();
        result.recv().ok()
    }
}
