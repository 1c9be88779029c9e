//! The messages of the control and event virtqueues. Integers are little-endian.

use crate::map::MapShape;
use crate::{Address, MAX_ADDRESSES};

pub const VIRTIO_ID: u16 = 63;
pub const CONTROL_RING: usize = 0;
pub const EVENT_RING: usize = 1;
pub const RING_SIZE: u16 = 256;

/// The most bytes in a program's object file.
pub const MAX_OBJECT: usize = 1 << 20;
pub const MAX_REQUEST: usize = MAX_OBJECT + 4096;
/// A reply buffer of this size holds any reply.
pub const MAX_REPLY: usize = 8 << 10;
/// The most pieces in an arena.
pub const MAX_PIECES: usize = 512;
/// The most claims that a tenant can hold.
pub const MAX_CLAIMS: usize = 4096;
/// A map's name is shorter than this.
pub const MAP_NAME: usize = 32;

numbered! {
    /// What a request asks for, with its body and that of its reply.
    Operation: u16 {
        /// [`Hello`], answered by [`Welcome`]. The device forgets everything else.
        Hello = 1,
        /// One or more [`Piece`]s.
        Arena = 2,
        /// A [`Slot`] and an object file, bare or certified, answered by [`Admitted`] and a
        /// [`MapInfo`] for each map.
        Admit = 3,
        /// A [`Slot`] and a [`Placement`] for each map of the program last admitted to it.
        Attach = 4,
        /// A [`Slot`]. Its claims and outbound queues go with it.
        Detach = 5,
        /// A [`QueueSetup`].
        Queue = 6,
        /// A [`Claim`].
        Claim = 7,
        /// A [`Claim`] exactly as it was made.
        Release = 8,
        /// No body. Handlers run from now on.
        Start = 9,
        /// No body, answered by a 64-bit value for each [`crate::Counter`].
        Counters = 10,
        /// Like `Admit`, with the name of a program in the host's registry for the object file.
        AdmitByName = 11,
        /// A [`ChainSetup`] and a chain's text.
        Chain = 12,
        /// A [`crate::stage::Join`], answered by a [`crate::stage::Seating`]. The arena is the area.
        Join = 13,
        /// No body, answered by the oldest unread lines that the guest's programs have printed.
        Printk = 16,
    }
}

numbered! {
    /// How a request ended. The body of any reply but `Ok` is a message in UTF-8.
    Status: u16 {
        Ok = 0,
        /// The request cannot be parsed.
        Malformed = 1,
        /// The version or the operation is unknown.
        Unsupported = 2,
        /// The device has forgotten the driver, which must start again from `Hello`.
        NeedsHello = 3,
        /// The request is well formed, but wrong here.
        Invalid = 4,
        /// The program was not admitted.
        Refused = 5,
    }
}

numbered! {
    /// What the device says on the event ring.
    Notice: u16 {
        /// The rings have started, and the device knows nothing of the driver.
        Hello = 1,
    }
}

/// [`QueueSetup::direction`]: handlers push, and the guest consumes.
pub const INBOUND: u32 = 0;
/// [`QueueSetup::direction`]: the guest pushes, and a handler consumes.
pub const OUTBOUND: u32 = 1;
/// [`QueueSetup::slot`]: the outbound queue's entries are Ethernet frames, and no handler runs.
pub const RAW_SLOT: u32 = u32::MAX;
/// [`Placement::flags`]: the memory is zeroed, and the device is to give it its first contents.
pub const FRESH: u32 = 1;
/// [`MapInfo::flags`]: the tenant's programs are to share the map by its name.
pub const PINNED: u32 = 1;
/// [`Admitted::flags`]: the object holds XDP programs, not a protocol.
pub const FUNCTION: u32 = 1;
/// [`Admitted::flags`]: the program is not proven. It has no cost bound, and runs on fuel.
pub const CONFINED: u32 = 2;

layout! {
    /// Starts every request, reply and event.
    pub struct Header {
        version: u16,
        /// An [`Operation`], a [`Status`] or a [`Notice`].
        code: u16,
        /// The size of the body that follows.
        length: u32,
    }

    pub struct Hello {
        /// The range of device versions that the driver speaks.
        oldest: u16,
        newest: u16,
        reserved: u32,
        /// Where the tenant's clock stands, in nanoseconds.
        clock: u64,
    }

    pub struct Welcome {
        /// The device version of every later message.
        version: u16,
        handler_version: u16,
        lanes: u32,
        mtu: u32,
        address_count: u32,
        max_cost: u64,
        max_arena: u64,
        mac: [u8; 6],
        reserved: u16,
        prefix_lengths: [u8; MAX_ADDRESSES],
        addresses: [Address; MAX_ADDRESSES],
    }

    /// Guest-physical memory, in whole pages.
    pub struct Piece {
        address: u64,
        length: u64,
    }

    pub struct Slot {
        slot: u32,
        reserved: u32,
    }

    pub struct Admitted {
        /// The SHA-256 of the object file.
        digest: [u8; 32],
        /// The worst case of the dearest handler, in instructions.
        cost: u64,
        instructions: u32,
        map_count: u32,
        /// The time that it took, or zero if the host had the program cached.
        verify_micros: u32,
        compile_micros: u32,
        flags: u32,
        reserved: u32,
    }

    pub struct MapInfo {
        /// Padded with zeros.
        name: [u8; MAP_NAME],
        shape: MapShape,
        flags: u32,
        reserved: u32,
    }

    pub struct Placement {
        offset: u32,
        flags: u32,
    }

    pub struct QueueSetup {
        lane: u32,
        direction: u32,
        index: u32,
        /// The program that consumes an outbound queue.
        slot: u32,
        offset: u32,
        /// Zero closes the queue.
        capacity: u32,
    }

    pub struct ChainSetup {
        /// [`crate::function::FROM_OUTSIDE`] for ingress, or [`crate::function::FROM_INSIDE`].
        side: u32,
        reserved: u32,
        /// What the text calls each slot, padded with zeros.
        names: [[u8; MAP_NAME]; crate::MAX_SLOTS],
    }

    pub struct Claim {
        slot: u32,
        protocol: u32,
        first_port: u16,
        last_port: u16,
    }
}
