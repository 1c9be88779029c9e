//! Admitted programs in, image out. Also the interpreter, which the compiler is tested against.
//!
//! `lift` writes a program as LLVM IR with every access checked, `optimise` links that with the
//! runtime's bitcode and makes machine code of the whole, and `image` loads it.

mod extension;
mod image;
mod instance;
mod interpret;
mod lift;
mod optimise;
#[doc(hidden)]
pub mod peers;

use serde::{Deserialize, Serialize};
use weft_admission::Program;

pub use extension::{Extension, Parameter};
pub use image::Image;
pub use instance::{Instance, Outcome};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Tier {
    /// Ready soon, and slow.
    Quick,
    #[default]
    Optimised,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Options {
    pub tier: Tier,
    /// A function may read the first [`weft_runtime::Packet::SLACK`] bytes from its packet's start
    /// unchecked, even if the packet is shorter and they are left from someone else's.
    pub trust_reads: bool,
    /// Keeps loads from running ahead of their checks, with LLVM's speculative load hardening.
    pub harden: bool,
}

/// A fault in Weft or in LLVM. No admitted program should cause one.
#[derive(Debug, thiserror::Error)]
#[error("the compiler failed: {0}")]
pub struct Error(String);

impl Error {
    fn new(cause: impl ToString) -> Self {
        Self(cause.to_string())
    }
}

/// Returns an ELF object for this machine's CPU, for [`Image::load`].
pub fn compile(program: &Program, options: Options) -> Result<Vec<u8>, Error> {
    let text = lift::lift(program, lift::Style::new(options));
    optimise::machine_code(text.as_bytes(), program.summary().instructions, options)
}
