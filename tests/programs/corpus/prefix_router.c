/* Forwards IPv4 by the longest prefix. */
#include "xdp.h"

/* A benchmark routes one packet over and over. */
#ifndef CHECK_TTL
#define CHECK_TTL 1
#endif

struct prefix {
    __u32 length;
    __be32 address;
};

struct hop {
    __u8 mac[ETH_ALEN];
};

struct {
    __uint(type, BPF_MAP_TYPE_LPM_TRIE);
    __type(key, struct prefix);
    __type(value, struct hop);
    __uint(max_entries, 4096);
    __uint(map_flags, BPF_F_NO_PREALLOC);
} routes SEC(".maps");

SEC("xdp") int route(struct xdp_md *ctx)
{
    struct ethhdr *eth = DATA(ctx);
    struct iphdr *ip = ipv4_of(ctx);

    if (!ip || (CHECK_TTL && ip->ttl <= 1))
        return XDP_PASS;

    struct prefix prefix = {32, ip->daddr};
    struct hop *hop = bpf_map_lookup_elem(&routes, &prefix);
    __u32 check = ip->check + bpf_htons(0x0100);

    if (!hop)
        return XDP_DROP;
    ip->ttl--;
    ip->check = check + (check >= 0xffff);
    __builtin_memcpy(eth->h_source, eth->h_dest, ETH_ALEN);
    __builtin_memcpy(eth->h_dest, hop->mac, ETH_ALEN);
    return XDP_TX;
}
