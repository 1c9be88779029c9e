//! The stock protocols. Each folder holds a protocol's handlers in C, and its guest side.
//! They use nothing that a tenant could not.

pub mod host;
pub mod tcp;
pub mod udp;
