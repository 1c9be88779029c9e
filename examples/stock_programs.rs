//! Writes the stock programs' object files into a folder: `stock_programs FOLDER`.

use std::path::PathBuf;

use weft_protos::{rpc, tcp, udp};

fn main() -> std::io::Result<()> {
    let folder = PathBuf::from(std::env::args_os().nth(1).unwrap_or_default());
    std::fs::write(folder.join("udp.o"), udp::OBJECT)?;
    std::fs::write(folder.join("rpc.o"), rpc::OBJECT)?;
    for connections in [1023, 8191, 32_767, 131_071] {
        let object = tcp::object(connections).expect("the handlers come in this size");
        std::fs::write(folder.join(format!("tcp-{connections}.o")), object)?;
    }
    for (name, object) in weft_functions::OBJECTS {
        std::fs::write(folder.join(format!("{name}.o")), object)?;
    }
    Ok(())
}
