//! Prints `weft_abi.h`.

fn main() -> std::fmt::Result {
    let mut header = String::new();
    weft_abi::c_header::write(&mut header)?;
    print!("{header}");
    Ok(())
}
