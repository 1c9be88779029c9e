//! Compiles the handlers to eBPF.

use std::process::Command;

fn main() {
    println!(
        "cargo::rerun-if-changed=sdk\ncargo::rerun-if-changed=udp\\
         ncargo::rerun-if-env-changed=CLANG"
    );
    let out = std::env::var("OUT_DIR").expect("cargo sets OUT_DIR");
    let compile = |clang: String| {
        let mut command = Command::new(clang);
        command.args([
            "-O2",
            "-g",
            "--target=bpfel",
            "-mcpu=v3",
            "-Wall",
            "-Wextra",
            "-Werror",
            "-fdebug-compilation-dir=.",
        ]);
        command
            .args(["-Isdk", "-c", "udp/udp.c", "-o", &format!("{out}/udp.o")])
            .status()
            .ok()
    };
    let candidates = std::env::var("CLANG")
        .into_iter()
        .chain(["clang-22", "clang"].map(String::from));
    match candidates.into_iter().find_map(compile) {
        Some(status) => assert!(status.success(), "udp.c does not compile"),
        None => {
            println!("cargo::error=clang was not found: install clang-22, set CLANG, or run `make`")
        }
    }
}
