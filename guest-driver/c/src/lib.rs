//! The C library. `weft_guest.h` is generated from these functions and their comments.
#![allow(unsafe_code, non_camel_case_types)]
// The rules for pointers stand once, at the top of the header. Each body is one use of them.
#![allow(clippy::missing_safety_doc, unsafe_op_in_unsafe_fn)]

mod chains;
mod device;
mod error;
mod maps;
mod programs;
mod queues;
mod stages;

use std::ffi::{CStr, c_char, c_void};

use crate::error::{Failure, Outcome};

/// A null pointer will do for no elements.
unsafe fn slice<'a, T>(start: *const T, count: usize) -> &'a [T] {
    match count {
        0 => &[],
        _ => std::slice::from_raw_parts(start, count),
    }
}

unsafe fn bytes<'a>(start: *const c_void, size: usize) -> &'a [u8] {
    slice(start.cast(), size)
}

unsafe fn text<'a>(start: *const c_char) -> Outcome<&'a str> {
    let text = (!start.is_null()).then(|| CStr::from_ptr(start).to_str().ok());
    text.flatten()
        .ok_or_else(|| Failure::new(libc::EINVAL, "the name is null, or not UTF-8"))
}
