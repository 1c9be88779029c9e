//! Programs and their claims.

use std::ffi::{c_char, c_int, c_void};

use weft_guest_driver::Source;

use crate::device::weft_device;
use crate::error::{Outcome, number, status};
use crate::{bytes, text};

fn load(device: &mut weft_device, source: Source<'_>) -> Outcome<c_int> {
    let (program, known) = (device.device.load(source)?, &mut device.programs);
    let free = known
        .iter()
        .position(Option::is_none)
        .unwrap_or(known.len());
    known.resize(known.len().max(free + 1), None);
    known[free] = Some(program);
    Ok(free as c_int)
}

/// Loads an object file, bare or certified, and returns the program's number. -EPERM is a refusal.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weft_program_load(
    device: &mut weft_device,
    object: *const c_void,
    size: usize,
) -> c_int {
    number(|| load(device, Source::Object(bytes(object, size))))
}

/// The same, from the host's registry.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weft_program_load_named(
    device: &mut weft_device,
    name: *const c_char,
) -> c_int {
    number(|| load(device, Source::Named(text(name)?)))
}

/// Claims and queues stay, and so does each map that keeps its name. On failure nothing changes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weft_program_replace(
    device: &mut weft_device,
    program: c_int,
    object: *const c_void,
    size: usize,
) -> c_int {
    let source = Source::Object(bytes(object, size));
    status(|| Ok(device.device.replace(device.program(program)?, source)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn weft_program_roll_back(device: &mut weft_device, program: c_int) -> c_int {
    status(|| Ok(device.device.roll_back(device.program(program)?)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn weft_program_unload(device: &mut weft_device, program: c_int) -> c_int {
    status(|| {
        device.device.unload(device.program(program)?)?;
        device.programs[program as usize] = None;
        Ok(())
    })
}

/// Has packets of an IP protocol, for these local ports, go to the program's receive handler.
#[unsafe(no_mangle)]
pub extern "C" fn weft_program_claim(
    device: &mut weft_device,
    program: c_int,
    protocol: u8,
    first_port: u16,
    last_port: u16,
) -> c_int {
    let ports = first_port..=last_port;
    status(|| {
        Ok(device
            .device
            .claim(device.program(program)?, protocol, ports)?)
    })
}

/// Gives up a claim, exactly as it was made.
#[unsafe(no_mangle)]
pub extern "C" fn weft_program_release(
    device: &mut weft_device,
    program: c_int,
    protocol: u8,
    first_port: u16,
    last_port: u16,
) -> c_int {
    let ports = first_port..=last_port;
    status(|| {
        Ok(device
            .device
            .release(device.program(program)?, protocol, ports)?)
    })
}
