//! Says that something slow is still going on.

use std::io::{IsTerminal, stderr};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

/// Work that takes less than this shows nothing.
const SLOW: Duration = Duration::from_millis(500);
const REDRAW: Duration = Duration::from_millis(100);
const CLEAR_LINE: &str = "\r\x1b[K";

/// Does `work`. From `first` on, and until it ends, `report` is told at each `interval` how long
/// it has taken.
pub fn watch<T>(
    [first, interval]: [Duration; 2],
    mut report: impl FnMut(Duration) + Send,
    work: impl FnOnce() -> T,
) -> T {
    let started = Instant::now();
    std::thread::scope(|scope| {
        let (_working, done) = mpsc::channel::<()>();
        let watcher = std::thread::Builder::new().name("weft-progress".into());
        // Without a thread, the work goes on unreported.
        let _ = watcher.spawn_scoped(scope, move || {
            let mut pause = first;
            while done.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                report(started.elapsed());
                pause = interval;
            }
        });
        work()
    })
}

/// Does `work`, with a line that says `what` if standard error is a terminal. Scripts see nothing.
pub fn show<T>(what: impl Fn() -> String + Sync, work: impl FnOnce() -> T) -> T {
    if !stderr().is_terminal() {
        return work();
    }
    let mut is_shown = false;
    let draw = |time: Duration| {
        let width = crossterm::terminal::size().map_or(0, |(columns, _)| usize::from(columns));
        let line = format!("{:.1}s {}", time.as_secs_f64(), what());
        let line = crate::table::cut(&line, width.checked_sub(1).unwrap_or(79));
        // The cursor is left at the start, so that other output takes the line's place.
        eprint!("{CLEAR_LINE}{line}\r");
        is_shown = true;
    };
    let outcome = watch([SLOW, REDRAW], draw, work);
    if is_shown {
        eprint!("{CLEAR_LINE}");
    }
    outcome
}
