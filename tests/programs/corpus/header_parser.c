/* Walks VLAN tags and IPv6 extension headers with a cursor, and drops some ports. */
#include "xdp.h"

struct cursor {
    void *at, *end;
};

static __always_inline void *take(struct cursor *cursor, int size)
{
    void *start = cursor->at;

    if (start + size > cursor->end)
        return NULL;
    cursor->at += size;
    return start;
}

static __always_inline int skip_ipv6(struct cursor *cursor)
{
    struct ipv6hdr *ip = take(cursor, sizeof(*ip));

    if (!ip)
        return -1;

    __u8 next = ip->nexthdr;

    for (int i = 0; i < 6; i++) {
        struct ipv6_opt_hdr *option = cursor->at;

        if ((void *)(option + 1) > cursor->end)
            return -1;
        if (next != IPPROTO_HOPOPTS && next != IPPROTO_ROUTING && next != IPPROTO_DSTOPTS)
            return next;
        next = option->nexthdr;
        cursor->at += (option->hdrlen + 1) * 8;
    }
    return -1;
}

static __always_inline int skip_ipv4(struct cursor *cursor)
{
    struct iphdr *ip = cursor->at;

    if ((void *)(ip + 1) > cursor->end || ip->ihl < 5)
        return -1;
    cursor->at += ip->ihl * 4;
    return ip->protocol;
}

SEC("xdp") int parse(struct xdp_md *ctx)
{
    struct cursor cursor = {DATA(ctx), END(ctx)};
    struct ethhdr *eth = take(&cursor, sizeof(*eth));
    int protocol;

    if (!eth)
        return XDP_ABORTED;

    __be16 type = eth->h_proto;

    for (int i = 0; i < 4 && (type == bpf_htons(ETH_P_8021Q) || type == bpf_htons(ETH_P_8021AD));
         i++) {
        __be16 *tag = take(&cursor, 4);

        if (!tag)
            return XDP_ABORTED;
        type = tag[1];
    }
    if (type == bpf_htons(ETH_P_IP))
        protocol = skip_ipv4(&cursor);
    else if (type == bpf_htons(ETH_P_IPV6))
        protocol = skip_ipv6(&cursor);
    else
        return XDP_PASS;
    if (protocol != IPPROTO_UDP && protocol != IPPROTO_TCP)
        return protocol < 0 ? XDP_ABORTED : XDP_PASS;

    struct udphdr *ports = take(&cursor, sizeof(*ports));

    return !ports || bpf_ntohs(ports->dest) % 3 == 0 ? XDP_DROP : XDP_PASS;
}
