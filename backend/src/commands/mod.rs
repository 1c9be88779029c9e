//! The command line.

mod capture;
mod certify;
mod check;
mod control;
mod new;
mod replay;
mod serve;

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, Parser, Subcommand};

use crate::Provider;
use crate::certificate::{self, Certified};
use crate::compiler::child;
use crate::compiler::job::Job;

/// One network stack per host, shared by its VMs and programmable by their tenants.
#[derive(Parser)]
#[command(name = "weft", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the backend in the foreground
    Serve(serve::Serve),
    /// Admit or refuse an object, offline, with the default limits
    Check(Object),
    /// Start a protocol of your own, in a new folder
    New(new::New),
    /// Run an XDP program over a capture
    Replay(replay::Replay),
    #[command(flatten)]
    Control(control::Command),
    #[command(flatten)]
    Certify(certify::Command),
    #[command(name = child::SUBCOMMAND, hide = true)]
    Child,
}

#[derive(Args)]
struct Object {
    /// An eBPF object file, bare or certified
    object: PathBuf,
    /// Run it with checks and fuel if it cannot be proven
    #[arg(long)]
    confined: bool,
    /// The XDP program to start in [default: the first that no program array holds]
    #[arg(long, value_name = "NAME")]
    function: Option<String>,
}

impl Object {
    fn job(&self) -> Result<Job> {
        let mut file = read_program(&self.object)?;
        if certificate::is_certified(&file) {
            file = Certified::open(&file)?.object.to_vec();
        }
        Ok(Job::new(file, self.function.clone(), self.confined))
    }
}

/// Reads no more than it takes to see that a file is too large.
fn read_program(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| {
        file.take(weft_abi::control::MAX_REQUEST as u64)
            .read_to_end(&mut bytes)
    });
    read.map(|_| bytes)
        .with_context(|| format!("cannot read {}", path.display()))
}

/// The whole `weft` program. The exit status is 1 if it refused or failed, and 2 on wrong usage.
pub fn main(provider: Provider) -> ExitCode {
    let out = &mut io::stdout();
    let outcome = match Cli::parse().command {
        Command::Serve(serve) => serve.run(provider, out),
        Command::Check(object) => check::run(&object, &provider, out),
        Command::New(new) => new.run(out),
        Command::Replay(replay) => replay.run(&provider, out),
        Command::Control(command) => command.run(out),
        Command::Certify(command) => command.run(&provider, out),
        Command::Child => child::serve(&provider),
    };
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::FAILURE;
    }
    let message = format!("{error:#}");
    eprintln!(
        "error: {}",
        message
            .strip_prefix("error: ")
            .unwrap_or(&message)
            .trim_end()
    );
    ExitCode::FAILURE
}
