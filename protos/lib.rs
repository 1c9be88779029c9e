//! The stock protocols. Each folder holds a protocol's handlers in C, and its guest side.
//! They use nothing that a tenant could not.

/// Declares numbers that handlers share with the guest.
macro_rules! constants {
    ($($(#[doc = $doc:literal])* $name:ident = $value:expr;)*) => {
        $($(#[doc = $doc])* pub const $name: u32 = $value;)*
        /// Each constant's name, value and description, for the C header.
        pub const CONSTANTS: &[(&str, u32, &[&str])] =
            &[$((stringify!($name), $name, &[$($doc),*])),*];
    };
}

pub mod host;
pub mod rpc;
pub mod tcp;
pub mod udp;
