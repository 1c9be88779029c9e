//! A plugin for bpf_conformance: runs the hex program on stdin through the optimising compiler,
//! without Prevail, and prints `r0`. The argument, if any, is its memory, in hex.

use std::error::Error;
use std::sync::Arc;

use weft_admission::{Policy, Proof};
use weft_jit::{Image, Instance, Options};

/// Calls the program with the packet, past its first eight bytes, as its memory; and puts its
/// result in those eight.
const CALLER: [[u8; 8]; 9] = [
    [0x61, 0x16, 0, 0, 0, 0, 0, 0], // r6 = ctx->data
    [0x61, 0x12, 4, 0, 0, 0, 0, 0], // r2 = ctx->data_end
    [0xbf, 0x61, 0, 0, 0, 0, 0, 0], // r1 = r6
    [0x07, 0x01, 0, 0, 8, 0, 0, 0], // r1 += 8
    [0x1f, 0x12, 0, 0, 0, 0, 0, 0], // r2 -= r1
    [0x85, 0x10, 0, 0, 3, 0, 0, 0], // call the program
    [0x7b, 0x06, 0, 0, 0, 0, 0, 0], // *(u64 *)r6 = r0
    [0xb7, 0x00, 0, 0, 2, 0, 0, 0], // r0 = XDP_PASS
    [0x95, 0x00, 0, 0, 0, 0, 0, 0], // exit
];
const FUEL: u64 = 100_000_000;

fn from_hex(text: &str) -> Result<Vec<u8>, hex::FromHexError> {
    hex::decode(text.split_whitespace().collect::<String>())
}

fn run() -> Result<u64, Box<dyn Error>> {
    let memory = from_hex(&std::env::args().nth(1).unwrap_or_default())?;
    let code = [
        CALLER.as_flattened(),
        &from_hex(&std::io::read_to_string(std::io::stdin())?)?,
    ]
    .concat();
    let program = weft_admission::admit_instructions(
        &code,
        &Policy {
            proof: Proof::Confined,
            ..Policy::default()
        },
    )?;
    let mut instance = Instance::compiled(
        Arc::new(Image::new(&program, Options::default(), &[])?),
        FUEL,
    )?;
    let outcome = instance
        .run(&[&[0; 8], &memory[..]].concat())
        .ok_or("the memory is too large")?;
    match outcome.packet.first_chunk() {
        Some(result) if instance.counters().drops() == 0 => Ok(u64::from_le_bytes(*result)),
        _ => Err("the program faulted, or ran out of fuel".into()),
    }
}

fn main() -> std::process::ExitCode {
    match run() {
        Ok(result) => println!("{result:x}"),
        Err(error) => {
            eprintln!("{error}");
            return std::process::ExitCode::FAILURE;
        }
    }
    std::process::ExitCode::SUCCESS
}
