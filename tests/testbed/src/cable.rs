//! A link that loses packets.

use crate::{Namespace, Wire, run};

/// A bridge between two namespaces, which drops packets at random in both directions.
pub struct Cable(Namespace);

impl Cable {
    /// `weft0` and `linux0`, as in [`Wire::lay`], with a cable between them.
    pub fn lay() -> (Self, Wire) {
        let [host, middle, linux] = [(); 3].map(|()| Namespace::create());
        for quiet in [&host, &middle] {
            let _ =
                quiet.enter(|| std::fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1"));
        }
        for table in ["iptables", "ip6tables"] {
            let path = format!("/proc/sys/net/bridge/bridge-nf-call-{table}");
            let _ = middle.enter(|| std::fs::write(path, "0"));
        }
        middle.ip("link add cable up type bridge mcast_snooping 0");
        for (leg, end, name) in [("left", &host, "weft0"), ("right", &linux, "linux0")] {
            middle.connect(leg, end, name);
            middle.ip(&format!("link set {leg} master cable"));
            run(middle
                .command("tc")
                .args(["qdisc", "add", "dev", leg, "clsact"]));
        }
        linux.ip("address add 192.0.2.1/24 dev linux0");
        linux.ip("address add 2001:db8::1/64 dev linux0 nodad");
        // Otherwise the cable would lose 64 KiB at a time.
        Self::set_segmentation(&linux, "linux0", false);
        Self::set_segmentation(&host, "weft0", false);
        (Self(middle), Wire { host, linux })
    }

    /// With segmentation offload, a veth carries up to 64 KiB as one packet.
    pub fn set_segmentation(end: &Namespace, name: &str, is_on: bool) {
        let state = if is_on { "on" } else { "off" };
        run(end.command("ethtool").args(["-K", name, "tso", state]));
    }

    /// Many kernels lack netem, but any user namespace may load a classic BPF filter.
    pub fn set_loss(&self, share: f64) {
        let threshold = (share * f64::from(u32::MAX)) as u32;
        // Load a random number; pass the packet if that is at least the threshold, or else drop it.
        let program = format!("4,32 0 0 4294963256,53 0 1 {threshold},6 0 0 0,6 0 0 2");
        for leg in ["left", "right"] {
            let filter =
                format!("filter replace dev {leg} ingress prio 1 handle 1 bpf da bytecode");
            run(self.0.command("tc").args(filter.split(' ')).arg(&program));
        }
    }
}
