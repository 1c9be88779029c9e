/* Rewrites the destination of UDP datagrams, and sums each again from its first byte to its last.
 */
#include "xdp.h"

SEC("xdp") int translate(struct xdp_md *ctx)
{
    struct iphdr *ip = ipv4_of(ctx);

    if (!ip || ip->protocol != IPPROTO_UDP || ip->ihl != 5)
        return XDP_PASS;

    struct udphdr *udp = (void *)(ip + 1);

    if ((void *)(udp + 1) > END(ctx))
        return XDP_DROP;
    ip->daddr = bpf_htonl(0xc0000207);
    ip->check = udp->check = 0;
    ip->check = fold(bpf_csum_diff(NULL, 0, (__be32 *)ip, sizeof(*ip), 0));

    __u64 sum = (__u64)ip->saddr + ip->daddr + udp->len + bpf_htons(IPPROTO_UDP);
    __u16 *word = (__u16 *)udp;

    for (int i = 0; i < 740 && (void *)(word + 1) <= END(ctx); i++)
        sum += *word++;
    if ((void *)word + 1 <= END(ctx))
        sum += *(__u8 *)word;
    udp->check = fold(sum) ?: 0xffff;
    return XDP_TX;
}
