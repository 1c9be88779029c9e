//! Writes the stock programs' object files into a folder: `stock_programs FOLDER`.

use std::path::PathBuf;

fn main() -> std::io::Result<()> {
    let folder = PathBuf::from(std::env::args_os().nth(1).unwrap_or_default());
    [("udp.o", weft_protos::udp::OBJECT)]
        .iter()
        .try_for_each(|(name, object)| std::fs::write(folder.join(name), object))
}
