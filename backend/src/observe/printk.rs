//! What programs print: all of it goes to the log, and a guest's own to that guest.

use log::Level;
use weft_abi::control::MAX_REPLY;

use crate::host::Tenant;

/// Takes what the workers hold for this tenant.
pub fn collect(tenant: &Tenant) {
    for trace in tenant.lanes.take_news().unwrap_or_default() {
        for line in trace.lines() {
            tenant.log.log(Level::Info, format_args!("printk: {line}"));
        }
    }
}

pub fn for_guest(tenant: &Tenant) -> Vec<u8> {
    collect(tenant);
    // The line that crosses the mark is far shorter than the other half.
    tenant.lanes.take_printed(MAX_REPLY / 2).into_bytes()
}
