//! The chains that a tenant makes of its own functions.

use std::ffi::{c_char, c_int};

use weft_guest_driver::Direction;

use crate::device::weft_device;
use crate::error::{Failure, Outcome, status};
use crate::{slice, text};

/// Which of a tenant's packets a chain sees.
pub const WEFT_INGRESS: c_int = 0;
pub const WEFT_EGRESS: c_int = 1;

/// What a chain's text calls a program.
#[repr(C)]
pub struct weft_chain_name {
    name: *const c_char,
    program: c_int,
}

/// Has packets cross a graph of loaded functions, such as "filter -> count; filter:2 -> drop". An
/// empty graph brings back the default. On failure the old chain runs on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weft_set_chain(
    device: &mut weft_device,
    direction: c_int,
    graph: *const c_char,
    names: *const weft_chain_name,
    name_count: usize,
) -> c_int {
    status(|| {
        let direction = match direction {
            WEFT_INGRESS => Direction::Ingress,
            WEFT_EGRESS => Direction::Egress,
            _ => {
                let message = "the direction is neither WEFT_INGRESS nor WEFT_EGRESS";
                return Err(Failure::new(libc::EINVAL, message));
            }
        };
        let names = slice(names, name_count).iter();
        let names = names.map(|it| Ok((text(it.name)?, device.program(it.program)?)));
        let names = names.collect::<Outcome<Vec<_>>>()?;
        Ok(device.device.set_chain(direction, text(graph)?, &names)?)
    })
}
