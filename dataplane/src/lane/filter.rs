//! Runs a lane's functions over the frames that arrive, and acts on their verdicts.
#![allow(unsafe_code)]

use weft_abi::Counter;
use weft_abi::function::Verdict;
use weft_runtime::{Frame, Lane, Packet, Work};

use super::network::{Link, Network};
use super::source;
use crate::dpdk::BURST;
use crate::program::Attached;

/// The `ingress_ifindex` that functions see: the tenant's one device.
const DEVICE: u32 = 1;

/// Leaves in `frames` those that pass. `passed` is empty before and after.
pub fn filter(
    function: &mut Attached,
    (lane, network): (&mut Lane<'static>, &mut Network),
    link: &mut Link<'_>,
    frames: &mut Vec<Frame>,
    passed: &mut Vec<Frame>,
) {
    while !frames.is_empty() {
        let count = frames.len().min(BURST);
        let mut packets = [Packet::default(); BURST];
        for (frame, packet) in frames.iter_mut().zip(&mut packets) {
            frame.finish_checksums();
            // SAFETY: a frame is next used below, when only its packet's results are read.
            *packet = unsafe { frame.lend() };
        }
        let faults = super::faults(lane);
        function.run(
            lane,
            &mut link.fabric.outbox,
            Work::Filter(&mut packets[..count]),
        );
        // A fault looks like `XDP_ABORTED`, but has been counted.
        let mut counted = super::faults(lane) - faults;
        for (frame, packet) in frames.drain(..count).zip(&packets) {
            let (start, flags) = (
                frame.start().saturating_add_signed(packet.moved()),
                frame.flags & Frame::FROM_KERNEL,
            );
            let mut frame = Frame::at(frame.into_buffer(), start, packet.bytes().len());
            let returns = packet.verdict() == Verdict::Transmit
                || (packet.verdict(), packet.device) == (Verdict::Redirect, DEVICE);
            frame.flags = flags;
            let reason = match packet.verdict() {
                Verdict::Aborted if counted > 0 => {
                    counted -= 1;
                    None
                }
                Verdict::Aborted | Verdict::Drop => Some(Counter::DropHandler),
                Verdict::Redirect if !returns => Some(Counter::DropNoRoute),
                _ if frame.parse().is_none() => Some(Counter::DropMalformed),
                _ if !returns => {
                    passed.push(frame);
                    continue;
                }
                _ if let Err(reason) = source::check(&frame, network, lane.mtu as usize) => {
                    Some(reason)
                }
                _ => {
                    lane.counters.add(Counter::Sent, 1);
                    network.send(link, frame, &mut lane.counters);
                    continue;
                }
            };
            reason
                .into_iter()
                .for_each(|reason| lane.counters.add(reason, 1));
            link.fabric.recycle(frame);
        }
    }
    std::mem::swap(frames, passed);
}
