//! Builds eBPF objects from C.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{run, source};

/// An object file, which is removed when this is dropped.
pub struct Object {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
    _folder: tempfile::TempDir,
}

impl std::fmt::Display for Object {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.path.display().fmt(out)
    }
}

pub fn clang() -> Command {
    let mut command = Command::new(std::env::var_os("CLANG").unwrap_or("clang-22".into()));
    command.args([
        "-Wall",
        "-Wextra",
        "-Werror",
        "-I/usr/include/x86_64-linux-gnu",
    ]);
    for folder in ["protos/sdk", "protos/udp", "tests/programs"] {
        command.arg("-I").arg(source(folder));
    }
    command
}

pub fn compile_file(file: &Path, flags: &str) -> Object {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let path = folder
        .path()
        .join(file.with_extension("o").file_name().unwrap_or_default());
    run(clang()
        .args(["-O2", "-g", "--target=bpfel", "-mcpu=v3", "-c"])
        .args(flags.split_whitespace())
        .arg(file)
        .arg("-o")
        .arg(&path));
    Object {
        bytes: std::fs::read(&path).expect("clang wrote the object"),
        path,
        _folder: folder,
    }
}

/// Builds a file of `tests/programs`, named without its `.c`.
pub fn compile(name: &str, flags: &str) -> Object {
    compile_file(&source(&format!("tests/programs/{name}.c")), flags)
}

pub fn compile_text(text: &str, flags: &str) -> Object {
    let folder = tempfile::tempdir().expect("a temporary folder");
    std::fs::write(folder.path().join("program.c"), text).expect("the source is written");
    compile_file(&folder.path().join("program.c"), flags)
}

/// The names, for [`compile`], of the programs in a folder of `tests/programs`.
pub fn list(folder: &str) -> Vec<String> {
    let files = std::fs::read_dir(source("tests/programs").join(folder))
        .expect("the folder exists")
        .flatten();
    let mut names: Vec<_> = files
        .filter_map(|file| {
            Some(format!(
                "{folder}/{}",
                file.file_name().to_str()?.strip_suffix(".c")?
            ))
        })
        .collect();
    names.sort();
    names
}

/// One of the `xdpfilt_*.o` that Debian's xdp-tools installs, such as `alw_all`.
pub fn xdp_filter(variant: &str) -> Vec<u8> {
    let path = format!("/usr/lib/x86_64-linux-gnu/bpf/xdpfilt_{variant}.o");
    std::fs::read(&path).unwrap_or_else(|error| panic!("{path}: {error}; install xdp-tools"))
}
