//! Tests of Weft as it is deployed: hypervisors, guests' drivers, restarts and packages.

mod kernel_module;
mod site;
