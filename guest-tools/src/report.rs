//! `weft-guest counters` and `weft-guest printk`.
//!
//! One process holds the device, so they ask it, through a [`Window`] that it keeps open.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use rustix::net::sockopt::socket_peercred;
use rustix::process::{geteuid, test_kill_process};
use weft_guest_driver::Device;

use crate::Tenant;

/// How often the device's holder looks for a question, and how long it may take to answer.
const LOOK: Duration = Duration::from_millis(50);
const PATIENCE: Duration = Duration::from_secs(15);
/// How long to wait for a device that no `weft-guest` holds, but another program may.
const VACANT: Duration = Duration::from_secs(2);
const NOBODY: u32 = 65534;
/// Starts an answer that is a failure.
const FAILED: &str = "error: ";

#[derive(Clone, Copy, Debug)]
enum Question {
    Counters,
    Printk,
}

#[derive(Args)]
pub struct Counters {
    /// Print them as one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct Printk {
    /// Keep printing lines as they come
    #[arg(long, short)]
    follow: bool,
}

/// Answers questions about a device, for its holder.
pub struct Window {
    doors: Vec<(Question, UnixListener)>,
    look_at: Instant,
}

/// True for root and for this user. In a user namespace, every user from outside it looks like
/// `nobody`; only the real one's processes can be signalled.
pub fn is_trusted(peer: impl AsFd) -> bool {
    socket_peercred(peer).is_ok_and(|peer| {
        let is_same = peer.uid == geteuid()
            && (peer.uid.as_raw() != NOBODY || test_kill_process(peer.pid).is_ok());
        peer.uid.is_root() || is_same
    })
}

impl Question {
    fn address(self, tenant: &Tenant) -> Result<SocketAddr> {
        let name = format!("weft-{self:?}-{}", tenant.identity()?).to_lowercase();
        Ok(SocketAddr::from_abstract_name(name)?)
    }

    fn answer(self, device: &mut Device) -> Result<String> {
        Ok(match self {
            Self::Counters => {
                let line = |(it, count): (weft_abi::Counter, _)| format!("{} {count}\n", it.name());
                device.counters()?.iter().map(line).collect()
            }
            Self::Printk => {
                let lines = device.printk()?.into_iter();
                lines.map(|line| line + "\n").collect()
            }
        })
    }

    /// Nothing if no `weft-guest` holds the device.
    fn ask_holder(self, tenant: &Tenant) -> Result<Option<String>> {
        let Ok(holder) = UnixStream::connect_addr(&self.address(tenant)?) else {
            return Ok(None);
        };
        let owner = socket_peercred(&holder)?.uid;
        ensure!(
            owner.is_root() || owner == geteuid() || geteuid().is_root(),
            "user {} holds the device: run as that user",
            owner.as_raw()
        );
        holder.set_read_timeout(Some(PATIENCE))?;
        let mut answer = String::new();
        let read = holder.take(1 << 20).read_to_string(&mut answer);
        read.context("the `weft-guest` that holds the device does not answer")?;
        let answer = answer.replace(|letter| !matches!(letter, ' '..='~' | '\n'), "?");
        match answer.strip_prefix(FAILED) {
            Some(reason) => bail!("{reason}"),
            None => Ok(Some(answer)),
        }
    }

    fn ask(self, tenant: &Tenant) -> Result<String> {
        if let Some(answer) = self.ask_holder(tenant)? {
            return Ok(answer);
        }
        let advice = "a program of your own that holds it can call `Device::counters` and \
                      `Device::printk`";
        // Without the module, opening the device would take it from whoever has it.
        ensure!(
            tenant.socket.is_some() || Path::new("/dev/weft").exists(),
            "no `weft-guest echo` or `exec` holds the device; {advice}"
        );
        let device = tenant.open_within(2, VACANT);
        self.answer(&mut device.with_context(|| format!("cannot open the device ({advice})"))?)
    }
}

impl Window {
    /// A name that someone else has taken is done without: the holder has other work.
    pub fn open(tenant: &Tenant) -> Self {
        let door = |question: Question| {
            let door = UnixListener::bind_addr(&question.address(tenant).ok()?).ok()?;
            door.set_nonblocking(true).ok().map(|()| (question, door))
        };
        let questions = [Question::Counters, Question::Printk].into_iter();
        Self {
            doors: questions.filter_map(door).collect(),
            look_at: Instant::now(),
        }
    }

    /// Never waits for whoever asks, and can be called at any rate.
    pub fn serve(&mut self, device: &mut Device) {
        let now = Instant::now();
        if now < self.look_at {
            return;
        }
        self.look_at = now + LOOK;
        for (question, door) in &self.doors {
            for mut asker in door.incoming().map_while(Result::ok).take(8) {
                let answer = match is_trusted(&asker) {
                    true => question.answer(device),
                    false => Err(anyhow::anyhow!(
                        "another user holds the device: run as root"
                    )),
                };
                let answer = answer.unwrap_or_else(|error| format!("{FAILED}{error:#}"));
                if asker.set_nonblocking(true).is_ok() {
                    let _ = asker.write_all(answer.as_bytes());
                }
            }
        }
    }
}

impl Counters {
    pub fn run(&self, tenant: &Tenant) -> Result<()> {
        let answer = Question::Counters.ask(tenant)?;
        let counters = answer.lines().filter_map(|line| line.split_once(' '));
        let text = if self.json {
            let fields = counters.map(|(name, count)| format!("{name:?}: {count}"));
            format!("{{{}}}\n", fields.collect::<Vec<_>>().join(", "))
        } else {
            let shown =
                counters.filter(|&(name, count)| count != "0" || !name.starts_with("drop_"));
            let line = |(name, count)| format!("{name:20}{count:>16}\n");
            shown.map(line).collect()
        };
        Ok(std::io::stdout().write_all(text.as_bytes())?)
    }
}

impl Printk {
    pub fn run(&self, tenant: &Tenant) -> Result<()> {
        let out = &mut std::io::stdout();
        if !self.follow {
            return Ok(out.write_all(Question::Printk.ask(tenant)?.as_bytes())?);
        }
        // Opening the device again and again would keep it from the program that is awaited.
        let mut is_waiting = false;
        loop {
            let lines = Question::Printk.ask_holder(tenant)?;
            if !std::mem::replace(&mut is_waiting, lines.is_none()) && is_waiting {
                eprintln!("waiting for `weft-guest echo` or `exec` to open the device");
            }
            out.write_all(lines.unwrap_or_default().as_bytes())?;
            std::thread::sleep(LOOK);
        }
    }
}
