//! The commands that talk to a running backend.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::Value;

use super::read_program;
use crate::config::DEFAULT_RUNTIME_DIR;
use crate::operator::{self, Action, Change, MapName, Request, Upload};
use crate::values::parse;

#[derive(Subcommand)]
pub enum Command {
    /// Load, replace, roll back or unload the operator's functions on a tenant
    #[command(subcommand)]
    Program(ProgramCommand),
    /// List, dump or edit a tenant's maps
    #[command(subcommand)]
    Map(MapCommand),
    /// Let a quarantined tenant run again
    Release(Target),
}

#[derive(Args)]
pub struct Backend {
    /// The backend's `runtime_dir`
    #[arg(long, value_name = "FOLDER", default_value = DEFAULT_RUNTIME_DIR)]
    runtime_dir: PathBuf,
}

#[derive(Args)]
pub struct Target {
    tenant: String,
    #[command(flatten)]
    backend: Backend,
}

#[derive(Args)]
pub struct SlotTarget {
    #[command(flatten)]
    target: Target,
    /// Functions run in the order of their slots, 0 to 7
    #[arg(long, default_value_t = 0)]
    slot: usize,
}

#[derive(Args)]
pub struct MapTarget {
    #[command(flatten)]
    target: Target,
    map: String,
    /// The program that has the map, such as guest/0, if several have one of that name
    #[arg(long)]
    place: Option<String>,
}

#[derive(Subcommand)]
pub enum ProgramCommand {
    /// Put an XDP program in a slot, in the place of what is there
    Load {
        #[command(flatten)]
        at: SlotTarget,
        /// An object file, bare or certified
        #[arg(required_unless_present = "name")]
        object: Option<PathBuf>,
        /// A program of the registry
        #[arg(long, conflicts_with = "object")]
        name: Option<String>,
        /// The XDP program to start in [default: the first that no program array holds]
        #[arg(long, value_name = "NAME")]
        function: Option<String>,
    },
    /// Go back to the slot's last program
    Rollback(SlotTarget),
    /// Empty a slot
    Unload(SlotTarget),
}

#[derive(Subcommand)]
pub enum MapCommand {
    /// Show each map's name and shape
    List(Target),
    /// Print each entry as a line of JSON
    Dump(MapTarget),
    /// Add an entry, or change the given fields of one. Both are JSON, as `dump` prints them
    #[command(allow_negative_numbers = true)]
    Set {
        #[command(flatten)]
        map: MapTarget,
        key: String,
        value: String,
    },
    /// Remove an entry
    #[command(allow_negative_numbers = true)]
    Delete {
        #[command(flatten)]
        map: MapTarget,
        key: String,
    },
}

impl Backend {
    pub fn ask(&self, request: &Request) -> Result<Value> {
        let ask = || operator::ask(&self.runtime_dir, request);
        match request {
            // `weft top` has the terminal to itself.
            Request::Status => ask(),
            _ => weft_observe::progress::show(|| "waiting for the backend".into(), ask),
        }
    }
}

impl Target {
    fn ask(self, action: Action) -> Result<Value> {
        let request = Request::Tenant(self.tenant, Box::new(action));
        self.backend.ask(&request)
    }
}

impl MapTarget {
    fn ask(self, action: impl FnOnce(MapName) -> Action) -> Result<Value> {
        self.target.ask(action(MapName {
            name: self.map,
            place: self.place,
        }))
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A field for a terminal. Names come from tenants.
fn text(item: &Value, field: &str) -> String {
    item[field].as_str().map_or_else(
        || item[field].to_string(),
        |text| text.replace(char::is_control, " "),
    )
}

fn describe(program: &Value) -> String {
    let [place, kind, name, proof, tier, instructions, digest] = [
        "place",
        "kind",
        "name",
        "proof",
        "tier",
        "instructions",
        "digest",
    ]
    .map(|field| text(program, field));
    let cost = program["cost"]
        .as_u64()
        .map(|cost| format!(", cost bound {cost}"))
        .unwrap_or_default();
    format!(
        "{place}: {kind} {name} ({digest:.16}), {proof}, {tier}, {instructions} instructions{cost}"
    )
}

impl Command {
    pub fn run(self, out: &mut impl Write) -> Result<()> {
        match self {
            Self::Release(target) => _ = target.ask(Action::Release)?,
            Self::Program(ProgramCommand::Load {
                at,
                object,
                name,
                function,
            }) => {
                let program = match object {
                    Some(path) => Upload::File(read_program(&path)?),
                    None => Upload::Named(name.unwrap_or_default()),
                };
                writeln!(
                    out,
                    "{}",
                    describe(&at.target.ask(Action::Load {
                        slot: at.slot,
                        program,
                        function
                    })?)
                )?;
            }
            Self::Program(ProgramCommand::Rollback(at)) => writeln!(
                out,
                "{}",
                describe(&at.target.ask(Action::RollBack { slot: at.slot })?)
            )?,
            Self::Program(ProgramCommand::Unload(at)) => {
                _ = at.target.ask(Action::Unload { slot: at.slot })?
            }
            Self::Map(MapCommand::List(target)) => {
                for map in items(&target.ask(Action::Maps)?) {
                    let shared = if map["shared"] == true {
                        ", shared by name"
                    } else {
                        ""
                    };
                    writeln!(
                        out,
                        "{}\t{}\t{}{shared}",
                        text(map, "place"),
                        text(map, "name"),
                        text(map, "shape")
                    )?;
                }
            }
            Self::Map(MapCommand::Dump(map)) => {
                items(&map.ask(Action::Dump)?).try_for_each(|entry| writeln!(out, "{entry}"))?
            }
            Self::Map(MapCommand::Set { map, key, value }) => {
                _ = map.ask(|name| Action::Edit(name, Change::Set(parse(&key), parse(&value))))?
            }
            Self::Map(MapCommand::Delete { map, key }) => {
                _ = map.ask(|name| Action::Edit(name, Change::Delete(parse(&key))))?
            }
        }
        Ok(())
    }
}
