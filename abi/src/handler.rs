//! What a handler is given and what it returns.

use crate::Address;

/// The event that a handler runs on. Its ELF section says which.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A claimed packet arrived.
    Receive,
    /// The guest pushed a queue entry.
    Queue,
    /// A timer fell due.
    Timer,
    /// A burst in which a handler called `weft_defer` has ended.
    Flush,
    /// An ICMP error quotes a claimed port.
    Error,
}

impl Event {
    pub const ALL: [Self; 5] = [
        Self::Receive,
        Self::Queue,
        Self::Timer,
        Self::Flush,
        Self::Error,
    ];

    pub const fn section(self) -> &'static str {
        match self {
            Self::Receive => "weft/rx",
            Self::Queue => "weft/queue",
            Self::Timer => "weft/timer",
            Self::Flush => "weft/flush",
            Self::Error => "weft/error",
        }
    }
}

constants! { CONSTANTS:
    /// Verdict: the event is dealt with.
    DONE: u64 = 0;
    /// Verdict: the event is thrown away, and counted.
    DROP: u64 = 1;
    /// Verdict: run again soon with the same queue entry, timer or flush.
    AGAIN: u64 = 2;
    /// The most bytes in a packet or a queue entry.
    MAX_DATA: usize = 9216;
    /// The most bytes of header that `weft_send` takes.
    MAX_HEADER: usize = 128;
    /// Put the transport checksum, with the pseudo-header, at `checksum_at`.
    SEND_CHECKSUM: u8 = 1;
    /// Put each packet's header and payload length, as 16 bits, at `length_at`.
    SEND_LENGTH: u8 = 2;
    /// Add the bytes of the earlier packets to the 32 bits at `sequence_at`.
    SEND_SEQUENCE: u8 = 4;
    /// `payload[0]` is a range of the event's data, not of the arena.
    SEND_FROM_DATA: u8 = 8;
}

layout! {
    /// A handler's argument. It is read-only, and a field that does not apply is zero.
    pub struct Context as "weft_ctx" {
        /// The packet from its transport header on, or the queue entry.
        data: u64,
        data_end: u64,
        /// The tenant's clock, in nanoseconds.
        now: u64,
        local: Address,
        remote: Address,
        lane: u32,
        /// The most bytes in an IP packet on the tenant's port.
        mtu: u32,
        /// How many packets `weft_send` takes now.
        room: u32,
        /// The queue's index, or the timer's key.
        source: u32,
        protocol: u8,
        /// DSCP in the high six bits, ECN in the low two.
        tos: u8,
        icmp_type: u8,
        icmp_code: u8,
        /// The path MTU that an ICMP error reports, or zero.
        path_mtu: u32,
    }

    /// A range of the arena, or of the event's data.
    pub struct Range as "weft_range" {
        offset: u32,
        length: u32,
    }

    /// What `weft_send` sends: packets that each hold the header and a piece of the payload.
    pub struct Send as "weft_send" {
        /// One of the tenant's addresses, or zero for its first of the right version.
        local: Address,
        remote: Address,
        payload: [Range; 2],
        /// The most payload bytes in one packet, or zero to send one packet.
        segment: u16,
        protocol: u8,
        tos: u8,
        /// Zero means 64.
        ttl: u8,
        /// `WEFT_SEND_*`.
        flags: u8,
        checksum_at: u8,
        length_at: u8,
        sequence_at: u8,
        /// The bits `last_mask` of this header byte are cleared in every packet but the last.
        last_at: u8,
        last_mask: u8,
        /// Must be zero.
        reserved: [u8; 5],
    }
}

/// Why a helper failed. It returns the negated number, which is Linux's.
pub mod errno {
    constants! { CONSTANTS:
        EPERM: i64 = 1;
        ENOENT: i64 = 2;
        E2BIG: i64 = 7;
        EAGAIN: i64 = 11;
        EACCES: i64 = 13;
        EFAULT: i64 = 14;
        EEXIST: i64 = 17;
        EINVAL: i64 = 22;
        ENOSPC: i64 = 28;
        EMSGSIZE: i64 = 90;
        ENOBUFS: i64 = 105;
    }
}

/// A pointer is a region number above a 32-bit offset, never a host address.
pub mod region {
    pub const DATA: u64 = 0;
    pub const CONTEXT: u64 = 1;
    pub const STACK: u64 = 2;
    /// Not memory: the offset is a map's index.
    pub const MAP_HANDLE: u64 = 4;
    /// Map `i` is region `FIRST_MAP + i`.
    pub const FIRST_MAP: u64 = 16;
    /// The offset of the first byte of data, far enough from zero that null plus a field faults.
    pub const DATA_START: u32 = 0x1_0000;

    #[inline(always)]
    pub const fn pointer(region: u64, offset: u32) -> u64 {
        region << 32 | offset as u64
    }
}

/// True for the IP protocols that the provider keeps: ICMP, and IPv6's extension headers.
#[inline(always)]
pub const fn is_provider_protocol(protocol: u8) -> bool {
    matches!(protocol, 0 | 1 | 43 | 44 | 51 | 58 | 60 | 135 | 139 | 140)
}
