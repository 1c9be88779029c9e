//! The control socket, through which the `weft` commands reach a running backend.
//!
//! A connection carries one request and one reply, each a line of JSON. The format is private to
//! one version of Weft.

mod maps;
mod programs;
mod status;

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::maps::{Change, MapName};
pub use self::programs::Slots;
pub use self::status::status;
use crate::compiler::Source;
use crate::host::{Host, Tenant};

const MAX_LINE: u64 = 4 << 20;
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Status,
    Tenant(String, Box<Action>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Action {
    Load {
        slot: usize,
        program: Upload,
        function: Option<String>,
    },
    RollBack {
        slot: usize,
    },
    Unload {
        slot: usize,
    },
    Release,
    Maps,
    Dump(MapName),
    Edit(MapName, Change),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Upload {
    File(#[serde(with = "hex")] Vec<u8>),
    Named(String),
}

/// No tenant's socket can have this name.
pub fn socket(runtime_dir: &Path) -> PathBuf {
    runtime_dir.join("control")
}

pub fn ask(runtime_dir: &Path, request: &Request) -> Result<Value> {
    let path = socket(runtime_dir);
    let mut stream = UnixStream::connect(&path).with_context(|| {
        format!(
            "no backend answers at {}: start `weft serve`, or name its folder with --runtime-dir",
            path.display()
        )
    })?;
    stream.write_all(&[serde_json::to_vec(request)?, vec![b'\n']].concat())?;
    let reply: Result<Value, String> =
        serde_json::from_reader(BufReader::new(stream)).context("the backend did not answer")?;
    reply.map_err(|message| anyhow!(message))
}

pub fn serve(host: &Host, listener: &UnixListener) {
    std::thread::scope(|scope| {
        for stream in listener.incoming().flatten() {
            let _ = std::thread::Builder::new()
                .name("weft-command".into())
                .spawn_scoped(scope, move || converse(host, &stream));
        }
    });
}

fn converse(host: &Host, mut stream: &UnixStream) -> Result<()> {
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    let mut line = String::new();
    BufReader::new(stream.take(MAX_LINE)).read_line(&mut line)?;
    let request = serde_json::from_str(&line)
        .context("the backend does not understand the command: use the `weft` that it runs");
    let reply = request
        .and_then(|request| answer(host, request))
        .map_err(|error| format!("{error:#}"));
    Ok(stream.write_all(&serde_json::to_vec(&reply)?)?)
}

fn answer(host: &Host, request: Request) -> Result<Value> {
    let Request::Tenant(name, action) = request else {
        return Ok(serde_json::to_value(status(host))?);
    };
    let tenant = host
        .tenants
        .iter()
        .find(|tenant| tenant.config.name == name);
    act(
        tenant.with_context(|| format!("there is no tenant {name:?}: `weft status` lists them"))?,
        *action,
    )
}

fn act(tenant: &Tenant, action: Action) -> Result<Value> {
    match action {
        Action::Load {
            slot,
            program: Upload::File(file),
            function,
        } => programs::load(tenant, slot, Source::File(&file), function),
        Action::Load {
            slot,
            program: Upload::Named(name),
            function,
        } => programs::load(tenant, slot, Source::Named(&name), function),
        Action::RollBack { slot } => programs::roll_back(tenant, slot),
        Action::Unload { slot } => programs::unload(tenant, slot).map(|()| Value::Null),
        Action::Release => {
            tenant.lanes.release();
            tenant.compiler.suspects.release(&tenant.config.name);
            Ok(Value::Null)
        }
        Action::Maps => Ok(maps::list(tenant)),
        Action::Dump(name) => maps::dump(tenant, &name),
        Action::Edit(name, change) => maps::edit(tenant, &name, &change).map(|()| Value::Null),
    }
}
