//! Streams on sockets. libc's own read and write from inside it, where no hook can see.

use std::ffi::{c_char, c_int, c_void};

use libc::FILE;

use crate::table::{self, Kind};

/// `cookie_io_functions_t`.
#[repr(C)]
struct Functions {
    read: unsafe extern "C" fn(*mut c_void, *mut c_void, usize) -> isize,
    write: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> isize,
    seek: extern "C" fn(*mut c_void, *mut i64, c_int) -> c_int,
    close: unsafe extern "C" fn(*mut c_void) -> c_int,
}

/// The start of glibc's `FILE`, which is part of its ABI.
#[repr(C)]
struct Stream {
    flags: c_int,
    pointers: [usize; 13],
    fd: c_int,
}

unsafe extern "C" {
    fn fopencookie(cookie: *mut c_void, mode: *const c_char, functions: Functions) -> *mut FILE;
    static mut stdin: *mut FILE;
    static mut stdout: *mut FILE;
    static mut stderr: *mut FILE;
}

unsafe extern "C" fn read(cookie: *mut c_void, bytes: *mut c_void, length: usize) -> isize {
    // SAFETY: libc passes its buffer.
    unsafe { libc::read(cookie.addr() as c_int, bytes, length) }
}

/// libc takes a short count for an error.
unsafe extern "C" fn write(cookie: *mut c_void, bytes: *const c_void, length: usize) -> isize {
    let mut done = 0;
    while done < length {
        // SAFETY: libc passes its buffer.
        match unsafe { libc::write(cookie.addr() as c_int, bytes.byte_add(done), length - done) } {
            ..=0 => break,
            written => done += written as usize,
        }
    }
    done as isize
}

extern "C" fn seek(_: *mut c_void, _: *mut i64, _: c_int) -> c_int {
    crate::kernel::set_errno(rustix::io::Errno::SPIPE);
    -1
}

unsafe extern "C" fn close(cookie: *mut c_void) -> c_int {
    // SAFETY: the stream owns its descriptor.
    unsafe { libc::close(cookie.addr() as c_int) }
}

/// # Safety
/// `mode` is a C string.
unsafe fn open(fd: c_int, mode: *const c_char) -> Option<*mut FILE> {
    table::is(fd, Kind::Tracked).then_some(())?;
    let functions = Functions {
        read,
        write,
        seek,
        close,
    };
    // SAFETY: the caller's promise. Only `fileno` reads the descriptor of such a stream.
    unsafe {
        let stream = fopencookie(
            std::ptr::without_provenance_mut(fd as usize),
            mode,
            functions,
        );
        stream.cast::<Stream>().as_mut()?.fd = fd;
        Some(stream)
    }
}

/// For a program that is started on a connection, as by inetd.
pub fn adopt_standard_streams() {
    // SAFETY: glibc lets these three be assigned, and the program has not started.
    unsafe {
        stdin = open(0, c"r".as_ptr()).unwrap_or(stdin);
        stdout = open(1, c"w".as_ptr()).unwrap_or(stdout);
        if let Some(stream) = open(2, c"w".as_ptr()) {
            libc::setvbuf(stream, std::ptr::null_mut(), libc::_IONBF, 0);
            stderr = stream;
        }
    }
}

hooks! {
    fn fdopen(fd: c_int, mode: *const c_char) -> usize {
        // SAFETY: it is the program's mode.
        unsafe { open(fd, mode) }.map(|stream| Ok(stream.expose_provenance()))
    }
}
