//! Shows what a backend is doing.
//!
//! The backend fills in a [`status::Status`]. [`report`], [`top`] and [`metrics`] are views of it,
//! and know nothing else of the backend.

pub mod capture;
pub mod dot;
pub mod http;
pub mod logs;
pub mod metrics;
pub mod progress;
mod reasons;
pub mod report;
pub mod status;
mod table;
pub mod top;
mod units;

pub use table::printable;
