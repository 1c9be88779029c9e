//! Links `weft-guest` statically, so that it runs in an initramfs with no libraries.
//!
//! Cargo has no `crt-static` for one package. So the linker is shown scripts, under the shared
//! libraries' names, that lead to the static ones.

use std::path::Path;
use std::process::Command;

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let found = Command::new("cc")
        .arg("-print-file-name=libc.a")
        .output()?
        .stdout;
    if !Path::new(String::from_utf8_lossy(&found).trim()).is_absolute() {
        println!("cargo::warning=there is no static C library, so weft-guest needs the shared one");
        return Ok(());
    }
    let out = std::env::var("OUT_DIR").expect("cargo sets OUT_DIR");
    for library in ["c", "m", "gcc_s"] {
        std::fs::write(
            format!("{out}/lib{library}.so"),
            "GROUP(-l:libc.a -l:libgcc_eh.a -l:libgcc.a)\n",
        )?;
    }
    println!("cargo::rustc-link-arg-bins=-L{out}\ncargo::rustc-link-arg-bins=-static-pie");
    Ok(())
}
