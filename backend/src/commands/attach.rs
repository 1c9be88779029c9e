//! `weft args` and `weft xml`.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::builder::RangedU64ValueParser;
use clap::{Args, Subcommand};

use super::ConfigFile;
use crate::hypervisor::{Attachment, Hypervisor, Version};

/// Far more than any domain's XML.
const MAX_XML: u64 = 16 << 20;

#[derive(Subcommand)]
pub enum Command {
    /// Print the arguments that give a hypervisor's guest a tenant's device
    Args {
        #[command(flatten)]
        device: Device,
        /// The guest's memory, all of which must be shared
        #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = size)]
        memory: String,
        /// QEMU runs without KVM [default: if there is no /dev/kvm]
        #[arg(long)]
        emulated: bool,
    },
    /// Print a libvirt domain's XML with a tenant's device and shared memory added
    Xml {
        #[command(flatten)]
        device: Device,
        /// The domain's XML [default: standard input]
        file: Option<PathBuf>,
    },
}

#[derive(Args)]
pub struct Device {
    /// The tenant's name in the config
    tenant: String,
    #[command(flatten)]
    config: ConfigFile,
    /// What runs the guest
    #[arg(long, value_name = "NAME", default_value = "stock-qemu")]
    hypervisor: Hypervisor,
    /// QEMU's version, which decides how some options are spelt
    #[arg(long, value_name = "VERSION", default_value = "7.2")]
    qemu_version: Version,
    /// For virtio-net, the pairs of queues [default: the tenant's lanes]
    #[arg(long, value_name = "COUNT")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=16))]
    queues: Option<usize>,
}

/// The form that both hypervisors take.
fn size(text: &str) -> Result<String, &'static str> {
    let text = text.replace(' ', "").to_uppercase();
    let text = text.trim_end_matches('B').trim_end_matches('I');
    match text.strip_suffix(['M', 'G']).map(str::parse::<u32>) {
        Some(Ok(1..)) => Ok(text.trim_start_matches('+').into()),
        _ => Err("write a whole number and a unit, such as 512M or 4G"),
    }
}

/// Leaves alone what needs no quotes, so that `$(weft args …)` works as well as pasting does.
fn quote(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:,=[]".contains(c);
    match word.chars().all(is_plain) {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

fn read_domain(file: Option<&PathBuf>) -> Result<String> {
    let (mut text, file) = (String::new(), file.filter(|path| path.as_os_str() != "-"));
    let read = match file {
        Some(path) => {
            std::fs::File::open(path).and_then(|file| file.take(MAX_XML).read_to_string(&mut text))
        }
        None => io::stdin().take(MAX_XML).read_to_string(&mut text),
    };
    let name = file.map_or("standard input".into(), |path| path.display().to_string());
    read.map(|_| text)
        .with_context(|| format!("cannot read {name} as UTF-8 text"))
}

impl Device {
    fn attachment(&self) -> Result<Attachment> {
        let hypervisor = (self.hypervisor, self.qemu_version);
        Attachment::new(&self.config.read()?, &self.tenant, hypervisor, self.queues)
    }
}

impl Command {
    pub fn run(&self, out: &mut impl Write) -> Result<()> {
        let text = match self {
            Self::Args {
                device,
                memory,
                emulated,
            } => {
                let is_emulated = *emulated || !Path::new("/dev/kvm").exists();
                let words = device.attachment()?.arguments(memory, is_emulated);
                let words: Vec<_> = words.iter().map(|word| quote(word)).collect();
                words.join(" ") + "\n"
            }
            Self::Xml { device, file } => device
                .attachment()?
                .add_to_domain(read_domain(file.as_ref())?)?,
        };
        Ok(out.write_all(text.as_bytes())?)
    }
}
