fn main() {
    // Set when `weft-jit` builds this crate a second time, as bitcode.
    println!("cargo::rustc-check-cfg=cfg(weft_bitcode)");
}
