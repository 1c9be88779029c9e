//! A target for each parser that Weft has: a function from bytes, and sound inputs to start from.
//!
//! A target says whether its input was taken. It must never panic or hang. `seeded.rs` drives them
//! in `make test`, and `guided.rs` under libFuzzer.

mod files;
mod packets;
mod programs;
mod sockets;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

#[global_allocator]
static ALLOCATOR: weft_admission::Meter = weft_admission::Meter;

type Seeds = Vec<Vec<u8>>;

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]) -> bool,
    pub seeds: fn() -> Seeds,
    /// How many inputs take a few tenths of a second.
    pub rounds: u64,
}

/// Each target is a module with its `run` and its `seeds`.
macro_rules! targets {
    ($($file:ident::$name:ident $rounds:literal,)*) => {
        &[$(Target {
            name: stringify!($name),
            run: $file::$name::run,
            seeds: $file::$name::seeds,
            rounds: $rounds,
        }),*]
    };
}

pub const TARGETS: &[Target] = targets![
    programs::object 2000,
    programs::instructions 1000,
    programs::certificate 1000,
    programs::map_value 5000,
    files::config 1000,
    files::stored_state 1000,
    files::chain 5000,
    files::rules 1000,
    files::keys 1000,
    files::libvirt_domain 300,
    files::capture_filter 1000,
    files::capture_file 500,
    files::capture_stream 2000,
    packets::frame 20_000,
    packets::tcp_segments 150,
    packets::rpc_packets 150,
    sockets::control_request 1500,
    sockets::vhost_messages 150,
    sockets::api_request 300,
    sockets::http_request 300,
];

/// For the parsers that read files. Whoever drives the targets removes it.
pub fn folder() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = tempfile::Builder::new().prefix("weft").tempdir_in("/tmp");
        folder.expect("a temporary folder").keep()
    });
    &FOLDER
}

fn file(name: &str, bytes: &[u8]) -> PathBuf {
    let path = folder().join(name);
    let made = std::fs::create_dir_all(path.with_file_name(""));
    made.and_then(|()| std::fs::write(&path, bytes))
        .expect("there is room");
    path
}

fn texts(texts: &[&str]) -> Seeds {
    texts.iter().map(|text| text.as_bytes().into()).collect()
}

/// Several messages in one input: each is a length, and that many bytes.
fn pieces(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    let next = move || {
        let (&length, rest) = bytes.split_first()?;
        let piece;
        (piece, bytes) = rest.split_at(rest.len().min(length.into()));
        Some(piece)
    };
    std::iter::from_fn(next).take(64)
}

fn joined(pieces: &[Vec<u8>]) -> Vec<u8> {
    let with_length = |piece: &Vec<u8>| [&[piece.len() as u8], &piece[..]].concat();
    pieces.iter().flat_map(with_length).collect()
}
