//! Other ways to build an image, for the benchmarks to compare with. The last two are unconfined.

use weft_admission::Program;

use crate::lift::{self, Style};
use crate::{Error, Options, optimise};

fn compile(program: &Program, style: Style) -> Result<Vec<u8>, Error> {
    optimise::machine_code(
        &[lift::lift(program, style)],
        crate::weight(program),
        Options::default(),
    )
}

/// Handlers, helpers and the burst loop are each optimised, and call one another.
pub fn separate(program: &Program) -> Result<Vec<u8>, Error> {
    compile(
        program,
        Style {
            joint: false,
            ..Style::new(Options::default())
        },
    )
}

/// The joint image without its checks.
pub fn open(program: &Program) -> Result<Vec<u8>, Error> {
    compile(
        program,
        Style {
            checked: false,
            ..Style::new(Options::default())
        },
    )
}

/// The joint image of bitcode that defines the `weft_on_*` functions itself.
pub fn native(bitcode: &[u8]) -> Result<Vec<u8>, Error> {
    optimise::machine_code(&[bitcode], 0, Options::default())
}
