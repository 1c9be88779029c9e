//! Compiles the handlers to eBPF.

use std::process::Command;

const FLAGS: &str = "-O2 -g --target=bpfel -mcpu=v3 -Wall -Wextra -Isdk -c handlers.c -o";

fn main() {
    println!("cargo::rerun-if-changed=handlers.c");
    println!("cargo::rerun-if-changed=sdk");
    println!("cargo::rerun-if-env-changed=CLANG");
    let object = std::env::var("OUT_DIR").expect("cargo sets OUT_DIR") + "/handlers.o";
    let compile = |clang| {
        let mut command = Command::new(clang);
        command.args(FLAGS.split(' ')).arg(&object).status().ok()
    };
    let mut candidates = std::env::var("CLANG")
        .into_iter()
        .chain(["clang-22", "clang"].map(String::from));
    match candidates.find_map(compile) {
        Some(status) => assert!(status.success(), "handlers.c does not compile"),
        None => println!("cargo::error=clang was not found: install it, or set CLANG"),
    }
}
