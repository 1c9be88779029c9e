//! Sending and receiving on a TCP connection.

use std::ffi::c_int;
use std::net::Shutdown;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::{Errno, Result};
use weft_commons::{Protocol, Role, State};
use weft_guest_driver::{Sender, Shared};
use weft_protos::tcp::{self, Streams};

use crate::entry::Entered;
use crate::kernel;
use crate::layer::{Layer, Open};
use crate::patience::Patience;
use crate::user::{Cursor, Message, Pointer};

/// The most that Linux moves in one call.
const MOST_BYTES: usize = 0x7fff_f000;

pub fn errno(error: tcp::Error) -> Errno {
    Errno::from_raw_os_error(error.errno())
}

fn is_failure(error: tcp::Error) -> bool {
    use tcp::Error::{Aborted, Refused, Reset, TimedOut, Unreachable};
    matches!(error, Reset | Refused | TimedOut | Unreachable | Aborted)
}

/// Linux returns what a call has done, and leaves its error for the next.
fn partial(done: usize, error: impl FnOnce() -> Result<usize>) -> Result<usize> {
    if done > 0 { Ok(done) } else { error() }
}

impl Layer {
    /// Runs `work` with the connection locked, and an outbound queue that has room.
    #[inline(always)]
    pub fn with_streams<T>(
        &mut self,
        open: Open,
        mut work: impl FnMut(&Streams<'_>, &mut Sender, &mut State) -> tcp::Result<T>,
    ) -> tcp::Result<T> {
        self.want_queues(Protocol::Tcp);
        self.push(|exchange| {
            let (streams, mut state) = (exchange.streams, open.socket.state.lock());
            let outcome = exchange.with_sender(Protocol::Tcp, |it| work(&streams, it, &mut state));
            outcome.unwrap_or(Err(tcp::Error::Busy))
        })
    }

    /// A connection's failure, the first time that anybody asks.
    pub fn take_error(&mut self, open: Open) -> Option<Errno> {
        let (streams, connection) = (self.exchange().streams, open.socket.connection());
        let error = streams.readiness(connection).ok()?.error?;
        if open.socket.has_reported.swap(true, Relaxed) {
            return None;
        }
        // Linux calls a reset that follows the peer's FIN a broken pipe.
        let had_ended = streams.peek(connection, MOST_BYTES, &mut []) == Ok(0);
        Some(match error {
            tcp::Error::Reset if had_ended => Errno::PIPE,
            error => errno(error),
        })
    }

    #[cold]
    fn send_error(&mut self, open: Open, error: tcp::Error, flags: c_int) -> Errno {
        let error = match is_failure(error) {
            true => self.take_error(open).unwrap_or(Errno::PIPE),
            false => errno(error),
        };
        if error == Errno::PIPE && flags & libc::MSG_NOSIGNAL == 0 {
            kernel::raise(libc::SIGPIPE);
        }
        error
    }

    pub fn shut_down(&mut self, open: Open, how: c_int) -> Result<c_int> {
        let how = match how {
            libc::SHUT_RD => Shutdown::Read,
            libc::SHUT_WR => Shutdown::Write,
            libc::SHUT_RDWR => Shutdown::Both,
            _ => return Err(Errno::INVAL),
        };
        let connection = open.socket.connection();
        let now = self.exchange().streams.readiness(connection);
        match now.map_err(errno)? {
            now if now.error.is_some() => return Err(Errno::NOTCONN),
            now if now.connecting => self.demote(open, Role::Fresh),
            _ => {
                self.with_streams(open, |streams, sender, _| {
                    streams.shutdown(sender, connection, how)
                })
                .map_err(errno)?;
                self.exchange().notify(open.id.index);
            }
        }
        Ok(0)
    }

    #[inline(always)]
    fn take(&mut self, open: Open, cursor: &mut Cursor<'_>, discards: bool) -> tcp::Result<usize> {
        self.with_streams(open, |streams, sender, state| {
            let (connection, most) = (open.socket.connection(), cursor.left);
            let length =
                streams.receive_with(sender, connection, most, |piece| match discards {
                    true => cursor.left -= piece.len(),
                    false => _ = cursor.scatter(piece),
                })?;
            state.consumed = state.consumed.wrapping_add(length as u32);
            Ok(length)
        })
    }

    fn peek(&mut self, open: Open, cursor: &mut Cursor<'_>, skip: usize) -> tcp::Result<usize> {
        let (streams, connection) = (self.exchange().streams, open.socket.connection());
        let _turn = open.socket.state.lock();
        let there = streams.available(connection)?.saturating_sub(skip);
        if there == 0 {
            // Whatever has come since the count is for the next try.
            return match streams.peek(connection, skip, &mut [0])? {
                0 => Ok(0),
                _ => Err(tcp::Error::WouldBlock),
            };
        }
        let (wanted, mut done) = (there.min(cursor.left), 0);
        while done < wanted {
            done += streams.peek(connection, skip + done, cursor.take(wanted - done))?;
        }
        Ok(done)
    }
}

impl Entered {
    /// Sends `total` bytes, or until `fill` leaves a piece short.
    #[inline(always)]
    fn send_all(
        &mut self,
        open: Open,
        total: usize,
        flags: c_int,
        mut fill: impl FnMut(Shared<'_>) -> usize,
    ) -> Result<usize> {
        let (total, mut done, mut has_ended) = (total.min(MOST_BYTES), 0, false);
        let mut patience = Patience::to_send(open, flags);
        loop {
            let sent = self.with_streams(open, |streams, sender, state| {
                let sent =
                    streams.send_with(sender, open.socket.connection(), total - done, |it| {
                        let filled = fill(it);
                        has_ended = filled < it.len();
                        filled
                    });
                if sent != Ok(total - done) && !has_ended {
                    state.stalls = state.stalls.wrapping_add(1);
                }
                sent
            });
            match sent {
                Ok(length) => done += length,
                Err(tcp::Error::WouldBlock) => {}
                Err(error) => return partial(done, || Err(self.send_error(open, error, flags))),
            }
            if sent.is_ok() && (done == total || has_ended) {
                return Ok(done);
            }
            // A buffer with room, in a tenant that has no pages left, must not make a poller spin.
            let now = self.exchange().streams.readiness(open.socket.connection());
            self.nodes[open.handle.key].is_starved = now.is_ok_and(|now| now.writable);
            if let Err(error) = patience.wait(self, open) {
                return partial(done, || Err(error));
            }
        }
    }

    #[inline]
    pub fn send_stream(&mut self, open: Open, message: &Message, flags: c_int) -> Result<usize> {
        if flags & libc::MSG_OOB != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        let mut cursor = message.cursor()?;
        self.send_all(open, cursor.left, flags, |piece| cursor.gather(piece))
    }

    /// The file is read straight into the send buffer.
    pub fn send_file(
        &mut self,
        open: Open,
        file: RawFd,
        offset: Pointer<i64>,
        count: usize,
    ) -> Result<usize> {
        let (mut position, mut failure) = (offset.optional(), None);
        let sent = self.send_all(open, count, 0, |piece| {
            let read = kernel::read_into(file, piece, position);
            let length = read.inspect_err(|&it| failure = Some(it)).unwrap_or(0);
            position = position.map(|position| position + length as i64);
            length
        })?;
        position.map_or(Ok(()), |position| offset.write(position))?;
        partial(sent, || failure.map_or(Ok(0), Err))
    }

    #[inline]
    pub fn receive_stream(
        &mut self,
        open: Open,
        message: &mut Message,
        flags: c_int,
    ) -> Result<usize> {
        if flags & (libc::MSG_OOB | libc::MSG_ERRQUEUE) != 0 {
            return kernel::receive(open.fd, message, flags);
        }
        (message.name_length, message.control_length, message.flags) = (0, 0, 0);
        let (mut cursor, mut done) = (message.cursor()?, 0);
        let mut patience = Patience::to_receive(open, flags);
        loop {
            let received = match flags & libc::MSG_PEEK {
                0 => self.take(open, &mut cursor, flags & libc::MSG_TRUNC != 0),
                _ => self.peek(open, &mut cursor, done),
            };
            match received {
                Ok(length) => {
                    done += length;
                    if length == 0 || cursor.left == 0 || flags & libc::MSG_WAITALL == 0 {
                        return Ok(done);
                    }
                }
                Err(tcp::Error::WouldBlock) => {
                    if let Err(error) = patience.wait(self, open) {
                        return partial(done, || Err(error));
                    }
                }
                Err(error) if is_failure(error) => {
                    return partial(done, || self.take_error(open).map_or(Ok(0), Err));
                }
                Err(error) => return partial(done, || Err(errno(error))),
            }
        }
    }
}
