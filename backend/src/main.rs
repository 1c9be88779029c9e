//! The `weft` program.

#[global_allocator]
static ALLOCATOR: weft_admission::Meter = weft_admission::Meter;

fn main() -> std::process::ExitCode {
    weft_backend::main(weft_backend::Provider::default())
}
