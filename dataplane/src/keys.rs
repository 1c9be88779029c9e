//! Protection keys: while a worker runs one tenant, the CPU shuts it out of the others' arenas.
#![allow(unsafe_code)]

/// Access is denied for every key but 0, which all other memory has.
const ALL_SHUT: u32 = 0x5555_5554;

/// A value of the CPU's key register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rights(u32);

impl Rights {
    /// For threads that manage arenas and run no tenant's code.
    pub const ALL: Self = Self(0);

    /// `key` is one that `pkey_alloc` returned.
    pub fn only(key: u32) -> Self {
        Self(ALL_SHUT & !(3 << (2 * key)))
    }

    /// Gives the calling thread these rights. Only call it once a key has been allocated: without
    /// protection keys the instruction is illegal.
    #[inline(always)]
    pub fn take(self) {
        // SAFETY: key 0 stays open, so no memory that Rust owns is shut.
        unsafe {
            std::arch::asm!("wrpkru", in("eax") self.0, in("ecx") 0, in("edx") 0, options(nostack, preserves_flags))
        };
    }
}
