//! `weft serve`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};

use crate::Provider;
use crate::config::Config;
use crate::host::Host;

/// The libraries' own lines are off: a guest can cause them at any rate.
const LOG: &str = "off,weft_backend=info";

#[derive(Args)]
pub struct Serve {
    /// The config, in TOML
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// Check the config and print it as understood; open nothing
    #[arg(long)]
    dry_run: bool,
}

impl Serve {
    pub fn run(&self, provider: Provider, out: &mut impl Write) -> Result<()> {
        let config = Config::read(&self.config)?;
        if self.dry_run {
            return Ok(out.write_all(toml::to_string(&config)?.as_bytes())?);
        }
        env_logger::Builder::from_env(env_logger::Env::new().filter_or("WEFT_LOG", LOG))
            .format_target(false)
            .init();
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        // Every thread inherits this, so the signals come to the `wait` below.
        let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
        signals.thread_block()?;
        let (host, _sockets) = Host::start(config, provider)?;
        let config = &host.config;
        log::info!(
            "serving tenants: {}, workers: {}, sockets: {}",
            config.tenants.len(),
            config.worker_count(),
            config.runtime_dir.display()
        );
        log::info!("stopping on {}", signals.wait()?);
        host.dataplane.stop();
        Ok(())
    }
}
