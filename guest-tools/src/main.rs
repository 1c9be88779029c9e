//! The `weft-guest` program.

mod echo;
mod ping;
mod programs;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use weft_guest_driver::{Device, Options};
use weft_protos::udp::{self, Udp};

/// The bytes in each queue.
const CAPACITY: u32 = 1 << 20;
/// The longest wait between two looks at [`Stop`].
const TICK: Duration = Duration::from_millis(200);

/// Uses a tenant's Weft device, from inside its VM or as a process on the host.
#[derive(Parser)]
#[command(name = "weft-guest", version)]
struct Cli {
    /// Attach as a process, to this tenant's socket [default: find the PCI device]
    #[arg(long, global = true, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// The PCI device's address, if it is not the first Weft device
    #[arg(long, global = true, value_name = "ADDRESS", conflicts_with = "socket")]
    pci: Option<String>,
    /// The memory for maps and queues
    #[arg(long, global = true, value_name = "MIB", default_value_t = 16)]
    arena_mib: u16,
    /// Load these handlers in the place of the stock UDP ones
    #[arg(long, global = true, value_name = "OBJECT")]
    handlers: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Send every datagram back
    Echo(echo::Echo),
    /// Send numbered datagrams to an echo server, and check and time what comes back
    Ping(ping::Ping),
}

/// Set by a signal. The program then ends in order, which resets the device.
#[derive(Default)]
struct Stop(Arc<AtomicBool>);

impl Stop {
    fn is_asked(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

fn run(cli: Cli) -> Result<()> {
    let object = match &cli.handlers {
        Some(path) => {
            std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?
        }
        None => udp::OBJECT.to_vec(),
    };
    let mut options = Options::default();
    (options.arena_bytes, options.pci_address) = (usize::from(cli.arena_mib) << 20, cli.pci);
    let device = match &cli.socket {
        Some(socket) => Device::connect(socket, &options),
        None => Device::find(&options),
    }?;
    let stop = Stop::default();
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, stop.0.clone())?;
    }
    let mut udp = Udp::load_variant(device, &object)?;
    let program = udp.program();
    println!(
        "admitted UDP: {}",
        programs::describe(&udp.device().admission(program)?)
    );
    match cli.command {
        Command::Echo(echo) => echo.run(&mut udp, &stop),
        Command::Ping(ping) => ping.run(&mut udp, &stop),
    }
}

fn main() -> ExitCode {
    let Err(error) = run(Cli::parse()) else {
        return ExitCode::SUCCESS;
    };
    eprintln!(
        "error: {}",
        format!("{error:#}").trim_start_matches("error: ")
    );
    ExitCode::FAILURE
}
