//! Tests of Weft as it is deployed: hypervisors, guests' drivers, restarts and packages.

mod commands;
mod frames;
mod kernel_module;
mod life_cycle;
mod migration;
mod restart;
mod service;
mod site;
mod virtio_net;
