//! Runs benchmarks, says how each did, and writes the results and their charts.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use serde_json::{Map, Value, json};

use crate::charts::{Curves, Mark, draw_ratios};
use crate::measure::Comparison;
use crate::profile::Profile;

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    /// A limit on Weft's own figure, and not on the ratio.
    Within(f64),
    None,
}

pub struct Benchmark {
    pub name: &'static str,
    pub unit: &'static str,
    pub target: Target,
    /// The error says why it cannot run here.
    pub run: fn() -> Result<Comparison, String>,
}

pub type Study = (&'static str, fn() -> Result<Curves, String>);

/// It is told where to leave its samples.
pub type Workload = (&'static str, fn(&Path) -> Result<Profile, String>);

pub struct Report {
    folder: PathBuf,
    results: Vec<Value>,
    marks: Vec<Mark>,
    curves: Map<String, Value>,
    profiles: Map<String, Value>,
    broken: Vec<&'static str>,
}

impl Report {
    pub fn new(folder: PathBuf) -> Self {
        std::fs::create_dir_all(&folder).expect("the folder is made");
        Self {
            folder,
            results: Vec::new(),
            marks: Vec::new(),
            curves: Map::new(),
            profiles: Map::new(),
            broken: Vec::new(),
        }
    }

    /// On a thread of its own, so that neither its pinning nor its failure reaches the next.
    fn attempt<T: Send + 'static>(
        &mut self,
        name: &'static str,
        run: impl FnOnce() -> Result<T, String> + Send + 'static,
    ) -> Option<T> {
        println!("{name}");
        let outcome = std::thread::spawn(run)
            .join()
            .inspect_err(|_| self.broken.push(name));
        outcome
            .ok()?
            .inspect_err(|reason| println!("  SKIPPED: {reason}"))
            .ok()
    }

    pub fn compare(
        &mut self,
        &Benchmark {
            name,
            unit,
            target,
            run,
        }: &Benchmark,
    ) {
        let Some(Comparison {
            weft,
            peer,
            ratio,
            spread,
        }) = self.attempt(name, run)
        else {
            return;
        };
        let (goal, is_met, target) = match target {
            Target::AtLeast(least) => (format!("at least {least}"), ratio >= least, Some(least)),
            Target::AtMost(most) => (format!("at most {most}"), ratio <= most, Some(most)),
            Target::Within(most) => (
                format!("Weft at most {most}"),
                weft <= most,
                Some(most / peer),
            ),
            Target::None => (String::new(), true, None),
        };
        let verdict =
            target.map(|_| format!(" ({goal}: {})", if is_met { "met" } else { "MISSED" }));
        println!(
            "  Weft {weft:.0}, peer {peer:.0} {unit}; ratio {ratio:.3}, from {:.3} to {:.3}{}",
            spread[0],
            spread[1],
            verdict.unwrap_or_default()
        );
        self.results.push(json!({ "name": name, "weft": weft, "peer": peer, "unit": unit, "ratio": ratio, "spread": spread }));
        self.marks.push(Mark {
            name,
            ratio,
            spread,
            target,
            is_missed: !is_met,
        });
        self.write("results.json", json!(self.results));
    }

    pub fn study(&mut self, &(name, run): &Study) {
        if let Some(curves) = self.attempt(name, run) {
            curves
                .draw(&self.folder.join(format!("{name}.svg")))
                .expect("the chart is drawn");
            self.curves.insert(name.into(), curves.to_json());
            self.write("curves.json", json!(self.curves));
        }
    }

    pub fn profile(&mut self, &(name, run): &Workload) {
        let file = self.folder.join(format!("{name}.perf"));
        if let Some(stages) = self.attempt(name, move || run(&file)) {
            let total: f64 = stages.iter().map(|stage| stage.1).sum();
            let parts = stages
                .iter()
                .map(|(name, time)| format!("{name} {time:.1}"));
            println!("  {total:.1} ns: {}", Vec::from_iter(parts).join(", "));
            self.profiles.insert(name.into(), Value::from_iter(stages));
            self.write("profiles.json", json!(self.profiles));
        }
    }

    fn write(&self, file: &str, value: Value) {
        std::fs::write(self.folder.join(file), format!("{value:#}\n"))
            .expect("the results are written");
    }

    pub fn finish(self) -> ExitCode {
        self.write("results.json", json!(self.results));
        if !self.marks.is_empty() {
            draw_ratios(&self.marks, &self.folder.join("ratios.svg")).expect("the chart is drawn");
        }
        if self.broken.is_empty() {
            return ExitCode::SUCCESS;
        }
        eprintln!(
            "these broke, as their messages above say: {}",
            self.broken.join(", ")
        );
        ExitCode::FAILURE
    }
}
