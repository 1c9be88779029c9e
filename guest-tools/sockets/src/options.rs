//! Socket options. The kernel socket checks and keeps every one, and Weft follows those it needs.

use std::ffi::c_int;
use std::os::fd::RawFd;

use libc::{IPPROTO_IP as IP, IPPROTO_IPV6 as IPV6, IPPROTO_TCP as TCP, SOL_SOCKET as SOCKET};
use rustix::io::{Errno, Result};
use weft_abi::Plain;
use weft_commons::message::Ask;
use weft_commons::{AGENT, End, Role, Tuning};

use crate::control_messages::{DESTINATION_V4, DESTINATION_V6, TOS_V4, TOS_V6};
use crate::layer::{Layer, Open};
use crate::stream::errno;
use crate::{address, kernel};

/// A level and a number.
pub type Name = (c_int, c_int);

/// The options that Weft follows, or that a connection takes from its listener.
const FOLLOWED: [Name; 22] = [
    (SOCKET, libc::SO_RCVTIMEO),
    (SOCKET, libc::SO_SNDTIMEO),
    (SOCKET, libc::SO_RCVBUF),
    (SOCKET, libc::SO_SNDBUF),
    (SOCKET, libc::SO_KEEPALIVE),
    (SOCKET, libc::SO_LINGER),
    (SOCKET, libc::SO_REUSEADDR),
    (TCP, libc::TCP_NODELAY),
    (TCP, libc::TCP_KEEPIDLE),
    (TCP, libc::TCP_KEEPINTVL),
    (TCP, libc::TCP_KEEPCNT),
    (TCP, libc::TCP_CONGESTION),
    (TCP, libc::TCP_USER_TIMEOUT),
    (IP, libc::IP_TOS),
    (IP, libc::IP_TTL),
    (IP, libc::IP_PKTINFO),
    (IP, libc::IP_RECVTOS),
    (IPV6, libc::IPV6_TCLASS),
    (IPV6, libc::IPV6_UNICAST_HOPS),
    (IPV6, libc::IPV6_V6ONLY),
    (IPV6, libc::IPV6_RECVPKTINFO),
    (IPV6, libc::IPV6_RECVTCLASS),
];

/// Whether only the kernel can honour an option, so that the socket must be left to it.
fn needs_kernel(name: Name, is_udp: bool) -> bool {
    match name {
        (SOCKET, libc::SO_BINDTODEVICE | libc::SO_BINDTOIFINDEX | libc::SO_ATTACH_FILTER)
        | (SOCKET, libc::SO_ATTACH_BPF | libc::SO_TIMESTAMPING | libc::SO_ZEROCOPY)
        | (SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF | libc::SO_ATTACH_REUSEPORT_EBPF)
        | (IP, libc::IP_OPTIONS | libc::IP_TRANSPARENT | libc::IP_MINTTL)
        | (IPV6, libc::IPV6_TRANSPARENT | libc::IPV6_MINHOPCOUNT)
        | (TCP, libc::TCP_MD5SIG | libc::TCP_MD5SIG_EXT | libc::TCP_REPAIR) => true,
        (SOCKET, libc::SO_TIMESTAMP | libc::SO_TIMESTAMPNS | libc::SO_RXQ_OVFL)
        | (IP, libc::IP_TTL | libc::IP_RECVTTL | libc::IP_RECVERR | libc::IP_RECVORIGDSTADDR)
        | (IP, libc::IP_ADD_MEMBERSHIP | libc::IP_ADD_SOURCE_MEMBERSHIP)
        | (IP | IPV6, libc::MCAST_JOIN_GROUP | libc::MCAST_JOIN_SOURCE_GROUP)
        | (IPV6, libc::IPV6_UNICAST_HOPS | libc::IPV6_RECVHOPLIMIT | libc::IPV6_RECVERR)
        | (IPV6, libc::IPV6_RECVORIGDSTADDR | libc::IPV6_ADD_MEMBERSHIP)
        | (libc::IPPROTO_UDP, _) => is_udp,
        _ => false,
    }
}

/// `value` is as the kernel gives it back.
fn follow(tuning: &mut Tuning, name: Name, value: &[u8; 16]) {
    let [number, second] = <[u32; 2]>::read(value, 0).unwrap_or_default();
    let [seconds, micros] = <[u64; 2]>::read(value, 0).unwrap_or_default();
    let time = seconds.saturating_mul(1_000_000).saturating_add(micros);
    let reports = |bit: u8| tuning.reports & !bit | if number != 0 { bit } else { 0 };
    match name {
        (SOCKET, libc::SO_RCVTIMEO) => tuning.receive_timeout = time,
        (SOCKET, libc::SO_SNDTIMEO) => tuning.send_timeout = time,
        (SOCKET, libc::SO_RCVBUF) => tuning.receive_buffer = number,
        (SOCKET, libc::SO_SNDBUF) => tuning.send_buffer = number,
        (SOCKET, libc::SO_KEEPALIVE) => tuning.keeps_alive = number != 0,
        (SOCKET, libc::SO_LINGER) => tuning.resets_on_close = number != 0 && second == 0,
        (TCP, libc::TCP_KEEPIDLE) => tuning.keep_idle = number,
        (TCP, libc::TCP_KEEPINTVL) => tuning.keep_interval = number,
        (TCP, libc::TCP_KEEPCNT) => tuning.keep_probes = number,
        (TCP, libc::TCP_CONGESTION) => tuning.uses_dctcp = value.starts_with(b"dctcp\0"),
        (IP, libc::IP_TOS) | (IPV6, libc::IPV6_TCLASS) => tuning.tos = number as u8,
        (IP, libc::IP_TTL) | (IPV6, libc::IPV6_UNICAST_HOPS) => tuning.ttl = number as u8,
        (IPV6, libc::IPV6_V6ONLY) => tuning.is_v6_only = number != 0,
        (IP, libc::IP_PKTINFO) => tuning.reports = reports(DESTINATION_V4),
        (IP, libc::IP_RECVTOS) => tuning.reports = reports(TOS_V4),
        (IPV6, libc::IPV6_RECVPKTINFO) => tuning.reports = reports(DESTINATION_V6),
        (IPV6, libc::IPV6_RECVTCLASS) => tuning.reports = reports(TOS_V6),
        _ => {}
    }
}

/// Copies the kernel socket's address to the commons, and returns it.
pub fn note_binding(open: Open) -> Result<End> {
    let (local, mut only) = (address::bound(open.fd)?, [0; 4]);
    let mut state = open.socket.state.lock();
    // Its default is a setting of the system's.
    if state.is_v6 {
        kernel::get_option(open.fd, (IPV6, libc::IPV6_V6ONLY), &mut only)?;
    }
    (state.local, state.tuning.is_v6_only) = (local, only != [0; 4]);
    Ok(local)
}

/// Gives a connection's kernel socket the options that were set on its listener.
pub fn inherit(listener: RawFd, connection: RawFd, changed: u32) {
    for (_, name) in (0..)
        .zip(FOLLOWED)
        .filter(|(bit, _)| changed >> bit & 1 == 1)
    {
        let mut value = [0; 16];
        let length = kernel::get_option(listener, name, &mut value).unwrap_or(0);
        // The kernel doubles these as they are set.
        if matches!(name, (SOCKET, libc::SO_RCVBUF | libc::SO_SNDBUF)) {
            (u32::read(&value, 0).unwrap_or(0) / 2).write(&mut value, 0);
        }
        let _ = kernel::set_option(connection, name, &value[..length]);
    }
}

impl Layer {
    /// Follows a `setsockopt` that the kernel has accepted.
    pub fn follow_option(&mut self, open: Open, name: Name) {
        let name = match name {
            (SOCKET, libc::SO_RCVBUFFORCE) => (SOCKET, libc::SO_RCVBUF),
            (SOCKET, libc::SO_SNDBUFFORCE) => (SOCKET, libc::SO_SNDBUF),
            name => name,
        };
        let (role, is_udp) = (open.socket.role(), open.socket.state.lock().is_udp);
        if role != Role::Connection && needs_kernel(name, is_udp) {
            return self.demote(open, Role::Kernel);
        }
        let Some(bit) = FOLLOWED.iter().position(|&other| other == name) else {
            return;
        };
        let mut value = [0; 16];
        let _ = kernel::get_option(open.fd, name, &mut value);
        let mut state = open.socket.state.lock();
        let before = state.tuning.tcp();
        follow(&mut state.tuning, name, &value);
        state.tuning.changed |= 1 << bit;
        let options = state.tuning.tcp();
        drop(state);
        match role {
            _ if options == before => {}
            Role::Listener => {
                self.exchange().tell(AGENT, open.id.index);
                let _ = self.ask(Ask::Settle, 0, 0);
            }
            Role::Connection => {
                let _ = self.with_streams(open, |streams, sender, _| {
                    streams.set_options(sender, open.socket.connection(), &options)
                });
            }
            _ => {}
        }
    }

    /// The options whose values the kernel socket cannot know.
    pub fn own_option(&mut self, open: Open, name: Name) -> Result<Option<Vec<u8>>> {
        let number = |number: u32| number.to_ne_bytes().to_vec();
        let code = |error: Errno| number(error.raw_os_error() as u32);
        Ok(match (open.socket.role(), name) {
            (Role::Connection, (SOCKET, libc::SO_ERROR)) => self.take_error(open).map(code),
            (Role::Datagram, (SOCKET, libc::SO_ERROR)) => self.take_datagram_error(open).map(code),
            (Role::Connection, (TCP, libc::TCP_MAXSEG)) => {
                let statistics = self.exchange().streams.statistics(open.socket.connection());
                Some(number(statistics.map_err(errno)?.segment_size))
            }
            (Role::Connection, (TCP, libc::TCP_INFO)) => Some(self.describe(open)?),
            _ => None,
        })
    }

    /// The kernel's `struct tcp_info`, with what Weft measures written over it.
    fn describe(&mut self, open: Open) -> Result<Vec<u8>> {
        macro_rules! at {
            ($field:ident) => {
                std::mem::offset_of!(libc::tcp_info, $field)
            };
        }
        const ESTABLISHED: u8 = 1;
        const SYN_SENT: u8 = 2;
        const FIN_WAIT: u8 = 5;
        const CLOSE: u8 = 7;
        const CLOSE_WAIT: u8 = 8;

        let mut info = vec![0; 512];
        let length = kernel::get_option(open.fd, (TCP, libc::TCP_INFO), &mut info)?;
        info.truncate(length);
        let (streams, connection) = (self.exchange().streams, open.socket.connection());
        let now = streams.readiness(connection).map_err(errno)?;
        let measured = streams.statistics(connection).map_err(errno)?;
        info[at!(tcpi_state)] = match (now.read_closed, now.write_closed) {
            _ if now.connecting => SYN_SENT,
            (false, false) => ESTABLISHED,
            (false, true) => FIN_WAIT,
            (true, false) => CLOSE_WAIT,
            (true, true) => CLOSE,
        };
        let segment = measured.segment_size.max(1);
        for (at, value) in [
            (at!(tcpi_snd_mss), segment),
            (at!(tcpi_rcv_mss), segment),
            (at!(tcpi_unacked), measured.unacknowledged.div_ceil(segment)),
            (at!(tcpi_pmtu), self.exchange().commons.settings().mtu),
            (at!(tcpi_rtt), measured.round_trip.as_micros() as u32),
            (at!(tcpi_rttvar), 0),
            (at!(tcpi_snd_cwnd), measured.congestion_window / segment),
            (at!(tcpi_total_retrans), measured.retransmissions),
        ] {
            value.write(&mut info, at);
        }
        Ok(info)
    }
}
