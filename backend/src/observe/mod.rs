//! Feeds the operator's views, which `weft-observe` renders, and the tenant's own.

pub mod metrics;
pub mod printk;
mod uploads;

pub use self::uploads::with_progress;
