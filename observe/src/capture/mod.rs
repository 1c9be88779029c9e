//! Captures: the filter, and the pcapng that goes from the backend to `weft capture`.

mod filter;
mod pcapng;

pub use self::filter::Filter;
pub use self::pcapng::{Frame, Totals, Writer, copy};
