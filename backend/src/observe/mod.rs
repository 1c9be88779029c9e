//! Feeds the operator's views, which `weft-observe` renders, and the tenant's own.

pub mod capture;
pub mod chains;
pub mod code;
pub mod metrics;
pub mod printk;
mod uploads;

pub use self::uploads::with_progress;
