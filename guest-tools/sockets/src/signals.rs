//! Stands in front of the program's signal handlers.
//!
//! A handler may use sockets, so it must not start while its thread is inside the layer. And a
//! blocking call must know which handlers ran, to choose between going on and `EINTR`.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use libc::{SA_RESETHAND, SA_RESTART, SA_SIGINFO, siginfo_t, sigset_t};
use rustix::io::Result;

use crate::entry::THREAD;
use crate::kernel;

type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// These come from the instruction that is running, and cannot wait.
const FAULTS: [c_int; 7] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGFPE,
    libc::SIGTRAP,
    libc::SIGSYS,
    libc::SIGABRT,
];

struct Installed {
    handler: AtomicUsize,
    takes_details: AtomicBool,
}

static INSTALLED: [Installed; 65] = [const {
    Installed {
        handler: AtomicUsize::new(0),
        takes_details: AtomicBool::new(false),
    }
}; 65];

unsafe extern "C" {
    /// libc's other name for `sigaction`, which the layer does not take over.
    fn __sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int;
}

fn exchange(signal: c_int, new: Option<&libc::sigaction>) -> Result<libc::sigaction> {
    // SAFETY: zeros are an action, and both pointers outlive the call.
    unsafe {
        let mut old = std::mem::zeroed();
        match __sigaction(signal, new.map_or(ptr::null(), ptr::from_ref), &mut old) {
            0 => Ok(old),
            _ => Err(kernel::errno()),
        }
    }
}

fn front() -> usize {
    on_signal as Handler as usize
}

/// `sigaction`, as the program sees it.
pub fn set_action(signal: c_int, mut new: Option<libc::sigaction>) -> Result<libc::sigaction> {
    let installed = INSTALLED.get(signal as usize);
    let Some(installed) = installed.filter(|_| !FAULTS.contains(&signal)) else {
        return exchange(signal, new.as_ref());
    };
    let handler = installed.handler.load(SeqCst);
    let took_details = installed.takes_details.load(SeqCst);
    if let Some(new) = &mut new
        && ![libc::SIG_DFL, libc::SIG_IGN, front()].contains(&new.sa_sigaction)
    {
        installed.handler.store(new.sa_sigaction, SeqCst);
        let takes_details = new.sa_flags & SA_SIGINFO != 0;
        installed.takes_details.store(takes_details, SeqCst);
        new.sa_sigaction = front();
        new.sa_flags |= SA_SIGINFO;
    }
    let mut old = exchange(signal, new.as_ref())?;
    if old.sa_sigaction == front() {
        old.sa_sigaction = handler;
        if !took_details {
            old.sa_flags &= !SA_SIGINFO;
        }
    }
    Ok(old)
}

/// Follows one of libc's older ways to install a handler, which returned `old`.
pub fn follow(signal: c_int, old: usize) -> usize {
    let old = match INSTALLED.get(signal as usize) {
        Some(installed) if old == front() => installed.handler.load(SeqCst),
        _ => old,
    };
    if let Ok(action) = exchange(signal, None)
        && action.sa_sigaction > libc::SIG_IGN
    {
        let _ = set_action(signal, Some(action));
    }
    old
}

extern "C" fn on_signal(signal: c_int, details: *mut siginfo_t, context: *mut c_void) {
    let bit = 1 << (signal - 1);
    if THREAD.with(|thread| thread.is_inside.get()) {
        THREAD.with(|thread| thread.held_back.set(thread.held_back.get() | bit));
        return kernel::keeping_errno(|| hold_back(signal, details, context.cast()));
    }
    let (caught, nudge) = THREAD.with(|thread| (thread.caught.get(), thread.nudge.take()));
    if let Some(nudge) = nudge {
        let _ = rustix::io::write(kernel::borrow(nudge), &1_u64.to_ne_bytes());
    }
    let handler = INSTALLED[signal as usize].handler.load(SeqCst);
    // SAFETY: the program gave this address as a handler. One that takes only the signal's number
    // ignores the other registers.
    let handler = unsafe { std::mem::transmute::<usize, Handler>(handler) };
    handler(signal, details, context);
    THREAD.with(|thread| thread.caught.set(caught | bit));
}

/// Blocks the signal and sends it again, so that the kernel delivers it as the program asked.
fn hold_back(signal: c_int, details: *mut siginfo_t, context: *mut libc::ucontext_t) {
    set_blocked(libc::SIG_BLOCK, 1 << (signal - 1));
    if let Ok(mut action) = exchange(signal, None)
        && action.sa_flags & SA_RESETHAND != 0
    {
        action.sa_sigaction = front();
        let _ = exchange(signal, Some(&action));
    }
    // SAFETY: the kernel passed both pointers to this handler.
    unsafe {
        libc::sigaddset(&raw mut (*context).uc_sigmask, signal);
        let (process, thread) = (libc::getpid(), libc::gettid());
        libc::syscall(
            libc::SYS_rt_tgsigqueueinfo,
            process,
            thread,
            signal,
            details,
        );
    }
}

fn numbers(signals: u64) -> impl Iterator<Item = c_int> {
    (1..=64).filter(move |signal| signals >> (signal - 1) & 1 == 1)
}

fn set_blocked(how: c_int, signals: u64) {
    // SAFETY: zeros are the empty set.
    unsafe {
        let mut set: sigset_t = std::mem::zeroed();
        numbers(signals).for_each(|signal| _ = libc::sigaddset(&mut set, signal));
        libc::pthread_sigmask(how, &set, ptr::null_mut());
    }
}

#[cold]
pub fn let_through(signals: u64) {
    set_blocked(libc::SIG_UNBLOCK, signals);
}

/// Whether a blocking call goes on after these handlers.
pub fn all_restart(signals: u64) -> bool {
    let restarts = |action: libc::sigaction| action.sa_flags & SA_RESTART != 0;
    numbers(signals).all(|signal| exchange(signal, None).is_ok_and(restarts))
}
