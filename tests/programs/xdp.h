/* What the XDP programs here share. They are written as for Linux, with libbpf's headers. */
#pragma once

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/tcp.h>
#include <linux/udp.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

char LICENSE[] SEC("license") = "Dual MIT/GPL";

#define DATA(ctx) ((void *)(long)(ctx)->data)
#define END(ctx) ((void *)(long)(ctx)->data_end)

#define MAP(name, kind, key_type, value_type, entries)                                             \
    struct {                                                                                       \
        __uint(type, BPF_MAP_TYPE_##kind);                                                         \
        __type(key, key_type);                                                                     \
        __type(value, value_type);                                                                 \
        __uint(max_entries, entries);                                                              \
    } name SEC(".maps")

/* The IPv4 header of an untagged frame, or NULL. */
static __always_inline struct iphdr *ipv4_of(struct xdp_md *ctx)
{
    struct ethhdr *eth = DATA(ctx);
    struct iphdr *ip = (void *)(eth + 1);

    if ((void *)(ip + 1) > END(ctx) || eth->h_proto != bpf_htons(ETH_P_IP) || ip->ihl < 5)
        return NULL;
    return ip;
}

static __always_inline __u16 fold(__u64 sum)
{
    for (int i = 0; i < 3; i++)
        sum = (sum & 0xffff) + (sum >> 16);
    return ~sum;
}
