//! Names the library as programs are to look for it.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libweft_guest.so.0");
}
