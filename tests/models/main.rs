//! Loom runs each model in every order that the memory model allows.
//!
//! `queue` is the runtime's own file, over the `memory` here. Each model also runs with each of its
//! barriers taken out, and must then fail: that shows that the barrier is needed, and that the
//! model can see it.

mod memory;
#[allow(dead_code)]
#[path = "../../runtime/src/queue.rs"]
mod queue;
mod sleeping;
mod transfer;

use std::cell::Cell;
use std::panic::catch_unwind;

use memory::Shared;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Barrier {
    /// The orderings of a record's word, and of the consumer's position.
    StoreRecord,
    LoadRecord,
    StoreHead,
    LoadHead,
    /// The fences.
    GuestSleeps,
    WorkerRings,
    WorkerSleeps,
    GuestKicks,
    AlarmWakes,
}

thread_local! {
    /// Loom's threads all run on the test's.
    static REMOVED: Cell<Option<Barrier>> = const { Cell::new(None) };
}

impl Barrier {
    fn stands(self) -> bool {
        REMOVED.get() != Some(self)
    }
}

fn holds_only_with(barriers: &[Barrier], model: fn()) {
    loom::model(model);
    for &barrier in barriers {
        REMOVED.set(Some(barrier));
        let failure = catch_unwind(|| loom::model(model)).err();
        let failure = failure.unwrap_or_else(|| panic!("the model holds without {barrier:?}"));
        let text = failure.downcast_ref::<String>().map(String::as_str);
        let text = text.or(failure.downcast_ref::<&str>().copied());
        let is_expected = |text: &str| text.contains("Causality") || text.contains("broken:");
        assert!(text.is_some_and(is_expected), "{barrier:?}: {text:?}");
    }
    REMOVED.set(None);
}
