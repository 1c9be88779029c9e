//! Tests of what an operator, and a tenant, can see.

mod capture;
mod guest;
mod inspect;
mod logs;
mod metrics;
mod status;
mod top;

use std::process::Command;

use weft_testbed::programs::{self, Object};
use weft_testbed::{Backend, binary};

/// Fails unless `text` has every one of `parts`.
#[track_caller]
fn assert_says(text: impl AsRef<str>, parts: &[&str]) {
    let text = text.as_ref();
    let missing: Vec<_> = parts.iter().filter(|part| !text.contains(**part)).collect();
    assert!(missing.is_empty(), "expected {missing:?} in:\n{text}");
}

/// A table, with one space between its cells.
fn squeezed(text: &str) -> String {
    let squeeze = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n";
    text.lines().map(squeeze).collect()
}

/// `weft`, for this backend. More arguments can follow.
fn weft(backend: &Backend, arguments: &str) -> Command {
    let mut command = Command::new(binary("weft"));
    command.args(arguments.split_whitespace());
    command.arg("--runtime-dir").arg(backend.folder());
    command
}

/// An XDP program that runs `body` on IPv4 datagrams, whose destination is in `port`.
fn function(name: &str, body: &str) -> Object {
    let text = format!(
        "#include \"xdp.h\"\nSEC(\"xdp\") int {name}(struct xdp_md *ctx) {{
        struct iphdr *ip = ipv4_of(ctx); struct udphdr *udp = (void *)(ip + 1);
        if (!ip || (void *)(udp + 1) > END(ctx)) return XDP_PASS;
        int port = bpf_ntohs(udp->dest);
        {body}
        return port ? XDP_PASS : XDP_DROP; }}"
    );
    programs::compile_text(&text, "")
}

/// For [`function`]: some thousands of cycles.
const TOIL: &str = "_Pragma(\"nounroll\") for (int i = 0; i < 2000; i++) \
                    port |= bpf_get_prandom_u32() % 1021 == 7;";
