//! Runs the protocol in a guest, or with `--socket` as a process on the host.

use std::error::Error;
use std::process::ExitCode;
use std::time::Duration;

use protocol::Protocol;
use weft_guest_driver::{Device, Options};

const USAGE: &str = "usage: @NAME@ [--socket PATH] (serve | ask ADDRESS NUMBER)";

fn open(socket: Option<&str>) -> weft_guest_driver::Result<Device> {
    match socket {
        Some(socket) => Device::connect(socket, &Options::default()),
        None => Device::find(&Options::default()),
    }
}

fn serve(socket: Option<&str>) -> Result<(), Box<dyn Error>> {
    let mut device = open(socket)?;
    let protocol = Protocol::load(&mut device)?;
    println!("serving");
    loop {
        // The handlers do the work. Waiting sets them up again if the backend restarts.
        device.wait(&[&protocol.receiver], Duration::from_secs(3600))?;
    }
}

fn ask(socket: Option<&str>, server: &str, number: &str) -> Result<(), Box<dyn Error>> {
    let server = (server.parse()).map_err(|_| format!("`{server}` is not an IP address"))?;
    let number = (number.parse()).map_err(|_| format!("`{number}` is not a whole number"))?;
    let mut device = open(socket)?;
    let mut protocol = Protocol::load(&mut device)?;
    protocol.ask(&device, server, number)?;
    device.wait(&[&protocol.receiver], Duration::from_secs(10))?;
    let (_, answer) = (protocol.answers().pop()).ok_or("no answer came: is the server up?")?;
    println!("{answer}");
    Ok(())
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let (socket, command) = match &arguments[..] {
        ["--socket", socket, rest @ ..] => (Some(*socket), rest),
        rest => (None, rest),
    };
    let outcome = match command {
        ["serve"] => serve(socket),
        ["ask", server, number] => ask(socket, server, number),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    if let Err(error) = outcome {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
