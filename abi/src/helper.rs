//! The functions that a handler may call. Admission, the compiler and the C header all read this.

/// What a helper takes in one register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Argument {
    Number,
    Map,
    /// Points to a key of the map in the first argument.
    Key,
    /// Points to a value of the map in the first argument.
    Value,
    /// Points to bytes that the helper reads. The next argument is their number.
    Input,
    /// Points to bytes that the helper fills. The next argument is their number.
    Output,
    /// Points to a [`crate::handler::Send`].
    Send,
}

/// What a helper returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Returns {
    Number,
    /// A pointer to a value of the map in the first argument, or null.
    Value,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Helper {
    pub number: u32,
    pub name: &'static str,
    pub arguments: &'static [(Argument, &'static str)],
    pub returns: Returns,
    /// What a call adds to the cost bound, in instructions.
    pub cost: u32,
    pub doc: &'static str,
}

macro_rules! helpers {
    ($(
        #[doc = $doc:literal]
        $number:literal $name:ident($($argument:ident: $kind:ident),*) -> $returns:ident, $cost:literal;
    )*) => {
        pub const HELPERS: &[Helper] = &[$(Helper {
            number: $number,
            name: stringify!($name),
            arguments: &[$((Argument::$kind, stringify!($argument))),*],
            returns: Returns::$returns,
            cost: $cost,
            doc: $doc,
        }),*];
    };
}

pub const MAP_UPDATE: u32 = 2;
pub const MAP_DELETE: u32 = 3;

helpers! {
    /// Returns a pointer to the key's value, or null.
    1 bpf_map_lookup_elem(map: Map, key: Key) -> Value, 30;
    /// Sets the key's value. `flags` is `BPF_ANY`, `BPF_NOEXIST` or `BPF_EXIST`.
    2 bpf_map_update_elem(map: Map, key: Key, value: Value, flags: Number) -> Number, 60;
    /// Removes the key.
    3 bpf_map_delete_elem(map: Map, key: Key) -> Number, 40;
    /// Returns the tenant's clock, in nanoseconds.
    5 bpf_ktime_get_ns() -> Number, 1;
    /// Returns 32 pseudo-random bits.
    7 bpf_get_prandom_u32() -> Number, 5;
    /// Returns the lane.
    8 bpf_get_smp_processor_id() -> Number, 1;
    /// Sends all of the packets or none, and returns how many.
    0x5700 weft_send(send: Send, header: Input, header_length: Number) -> Number, 300;
    /// Pushes one entry to the guest: the header, then a range of the event's data.
    0x5701 weft_push(queue: Number, header: Input, header_length: Number, offset: Number, length: Number) -> Number, 150;
    /// Arms a timer for a time on the tenant's clock. Zero disarms it.
    0x5702 weft_timer_set(key: Number, deadline: Number) -> Number, 40;
    /// Asks for the flush handler to run at the end of this burst.
    0x5703 weft_defer() -> Number, 1;
    /// Returns 1 if the packet's transport checksum, whose field is at `offset`, is right.
    0x5704 weft_checksum_ok(offset: Number) -> Number, 300;
    /// Copies from the event's data.
    0x5705 weft_data_read(offset: Number, to: Output, length: Number) -> Number, 100;
    /// Copies from the arena.
    0x5706 weft_arena_read(offset: Number, to: Output, length: Number) -> Number, 100;
    /// Copies to the arena.
    0x5707 weft_arena_write(offset: Number, from: Input, length: Number) -> Number, 100;
    /// Copies from the event's data to the arena.
    0x5708 weft_arena_store(offset: Number, data_offset: Number, length: Number) -> Number, 100;
}

pub fn by_number(number: u32) -> Option<&'static Helper> {
    HELPERS.iter().find(|helper| helper.number == number)
}
