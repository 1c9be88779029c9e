/* One end of an IP-in-IP tunnel: wraps plain IPv4 packets, and unwraps wrapped ones. */
#include "xdp.h"

const volatile __be32 ends[2] = {0x010200c0, 0x016433c6};

static __always_inline int move_ethernet(struct xdp_md *ctx, int delta)
{
    struct ethhdr *eth = DATA(ctx), saved;

    if ((void *)(eth + 1) > END(ctx))
        return -1;
    saved = *eth;
    if (bpf_xdp_adjust_head(ctx, delta))
        return -1;
    eth = DATA(ctx);
    if ((void *)(eth + 1) > END(ctx))
        return -1;
    *eth = saved;
    return 0;
}

SEC("xdp") int tunnel(struct xdp_md *ctx)
{
    struct iphdr *ip = ipv4_of(ctx);
    __u64 sum = 0;

    if (!ip)
        return XDP_PASS;
    if (ip->protocol == IPPROTO_IPIP)
        return move_ethernet(ctx, sizeof(*ip)) ? XDP_DROP : XDP_PASS;

    struct iphdr outer = {
        .version = 4,
        .ihl = 5,
        .tos = ip->tos,
        .tot_len = bpf_htons(bpf_ntohs(ip->tot_len) + sizeof(outer)),
        .ttl = 64,
        .protocol = IPPROTO_IPIP,
        .saddr = ends[0],
        .daddr = ends[1],
    };

    if (move_ethernet(ctx, -(int)sizeof(outer)))
        return XDP_DROP;
    ip = DATA(ctx) + ETH_HLEN;
    if ((void *)(ip + 1) > END(ctx))
        return XDP_DROP;
    __builtin_memcpy(ip, &outer, sizeof(outer));
    for (unsigned i = 0; i < sizeof(outer) / 2; i++)
        sum += ((__u16 __attribute__((may_alias)) *)ip)[i];
    ip->check = fold(sum);
    return XDP_TX;
}
