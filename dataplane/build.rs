//! Builds the shim over DPDK's inline functions, and links the libraries that it needs.

fn main() {
    println!("cargo::rerun-if-changed=src/dpdk/shim.c");
    let Ok(dpdk) = pkg_config::Config::new()
        .cargo_metadata(false)
        .probe("libdpdk")
    else {
        return println!("cargo::error=DPDK was not found: install libdpdk-dev, or run `make`");
    };
    let mut build = cc::Build::new();
    for folder in &dpdk.include_paths {
        build.flag("-isystem").flag(folder);
    }
    build
        .file("src/dpdk/shim.c")
        .flags(["-march=corei7", "-include", "rte_config.h"]);
    build
        .opt_level(2)
        .extra_warnings(true)
        .warnings_into_errors(true)
        .compile("weft_dpdk");
    for folder in &dpdk.link_paths {
        println!("cargo::rustc-link-search={}", folder.display());
    }
    // DPDK loads its drivers itself.
    for library in ["eal", "ethdev", "mbuf", "mempool"] {
        println!("cargo::rustc-link-lib=rte_{library}");
    }
}
