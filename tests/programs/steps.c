/* Small functions to make chains of, one for each macro. They work on UDP over IPv4. */
#include "xdp.h"

struct datagram {
    struct ethhdr eth;
    struct iphdr ip;
    struct udphdr udp;
    __u8 order;
    __u8 marks[8];
} __attribute__((packed));

struct tally {
    __u64 packets;
    __u64 drops_all;
    __u64 noise;
};

MAP(tallies, PERCPU_ARRAY, __u32, struct tally, 1);

static __always_inline __attribute__((unused)) void mend_checksum(struct datagram *it)
{
    __u16 words[sizeof it->ip / 2];
    __u64 sum = 0;

    it->ip.check = 0;
    __builtin_memcpy(words, &it->ip, sizeof words);
    for (unsigned i = 0; i < sizeof words / 2; i++)
        sum += words[i];
    it->ip.check = fold(sum);
}

static __always_inline __attribute__((unused)) int turn_round(struct datagram *it)
{
    __u32 address = it->ip.saddr;
    __u16 port = it->udp.source;

    it->ip.saddr = it->ip.daddr;
    it->ip.daddr = address;
    it->udp.source = it->udp.dest;
    it->udp.dest = port;
    return XDP_TX;
}

SEC("xdp") int step(struct xdp_md *ctx)
{
    struct tally *tally = bpf_map_lookup_elem(&tallies, &(__u32){0});
    struct datagram *it = DATA(ctx);

    if (!tally)
        return XDP_ABORTED;
    tally->packets++;
#ifdef COUNT
    return XDP_PASS;
#endif
    if ((void *)(it + 1) > END(ctx) || !ipv4_of(ctx) || it->ip.protocol != IPPROTO_UDP)
        return XDP_PASS;
    if (tally->drops_all)
        return XDP_DROP;

#ifdef MARK
    /* Signs the payload: in lower case on ingress, and in upper case on egress. */
#pragma clang loop unroll(full)
    for (unsigned i = sizeof it->marks - 1; i > 0; i--)
        it->marks[i] = it->marks[i - 1];
    it->marks[0] = ctx->ingress_ifindex == 1 ? MARK + 'a' : MARK + 'A';
    it->udp.check = 0;
#endif

#ifdef OBEY
    if (it->order == 't') {
        it->order = '.';
        return turn_round(it);
    }
    if (it->order == 'd')
        return XDP_DROP;
    if (it->order >= '2' && it->order <= '9')
        return bpf_redirect(it->order - '0', 0);
#endif

#ifdef SOURCE
    /* Sends from 10.0.0.SOURCE, and has what comes in go to 10.0.0.1. */
    if (ctx->ingress_ifindex == 1)
        it->ip.daddr = bpf_htonl(0x0a000001);
    else
        it->ip.saddr = bpf_htonl(0x0a000000 + SOURCE);
    it->udp.check = 0;
    mend_checksum(it);
#endif

#ifdef WORK
    /* Spends time and bounces the packet, which keeps one that a tenant sent to itself going. */
    __u64 noise = tally->noise | 1;

#pragma clang loop unroll(disable)
    for (unsigned i = 0; i < WORK; i++)
        noise = (noise ^ noise >> 7) * 0x2545f491;
    tally->noise = noise;
    return turn_round(it);
#endif
    return XDP_PASS;
}
