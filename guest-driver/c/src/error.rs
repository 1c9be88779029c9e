//! Failures, as a number and a message.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};

use weft_guest_driver::{Error, Status};

thread_local! {
    static LAST: RefCell<CString> = RefCell::default();
}

pub struct Failure(c_int, String);

pub type Outcome<T> = Result<T, Failure>;

impl Failure {
    pub fn new(errno: c_int, message: impl Into<String>) -> Self {
        Self(errno, message.into())
    }

    fn report(self) -> c_int {
        LAST.set(CString::new(self.1.replace('\0', " ")).unwrap_or_default());
        -self.0
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let errno = match &error {
            Error::Rejected {
                status: Status::Refused,
                ..
            } => libc::EPERM,
            Error::Unavailable(_) => libc::ENODEV,
            Error::Io(error) => error.raw_os_error().unwrap_or(libc::EIO),
            _ => libc::EINVAL,
        };
        Self::new(errno, error.to_string())
    }
}

pub fn number(work: impl FnOnce() -> Outcome<c_int>) -> c_int {
    work().unwrap_or_else(Failure::report)
}

pub fn status(work: impl FnOnce() -> Outcome<()>) -> c_int {
    number(|| work().map(|()| 0))
}

pub fn boxed<T>(work: impl FnOnce() -> Outcome<T>) -> Option<Box<T>> {
    work().map(Box::new).map_err(Failure::report).ok()
}

/// The cause and the fix of this thread's last failure. The text lasts until its next.
#[unsafe(no_mangle)]
pub extern "C" fn weft_last_error() -> *const c_char {
    LAST.with_borrow(|message| message.as_ptr())
}
