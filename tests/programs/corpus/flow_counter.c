/* Counts the packets and bytes of each IPv4 flow. */
#include "xdp.h"

struct flow {
    __be32 source, destination;
    __be16 source_port, destination_port;
    __u32 protocol;
};

struct totals {
    __u64 packets, bytes;
};

MAP(flows, LRU_PERCPU_HASH, struct flow, struct totals, 16384);

SEC("xdp") int count_flows(struct xdp_md *ctx)
{
    struct iphdr *ip = ipv4_of(ctx);

    if (!ip)
        return XDP_PASS;

    struct flow flow = {ip->saddr, ip->daddr, 0, 0, ip->protocol};
    struct udphdr *ports = (void *)ip + ip->ihl * 4;
    __u64 length = END(ctx) - DATA(ctx);

    if (ip->protocol == IPPROTO_UDP || ip->protocol == IPPROTO_TCP) {
        if ((void *)(ports + 1) > END(ctx))
            return XDP_DROP;
        flow.source_port = ports->source;
        flow.destination_port = ports->dest;
    }

    struct totals first = {1, length}, *totals = bpf_map_lookup_elem(&flows, &flow);

    if (totals) {
        totals->packets++;
        totals->bytes += length;
    } else {
        bpf_map_update_elem(&flows, &flow, &first, BPF_NOEXIST);
    }
    return XDP_PASS;
}
