/* Clamps the MSS of a SYN, with a rolled loop over its options. */
#include "xdp.h"

#define MOST 1300

SEC("xdp") int clamp(struct xdp_md *ctx)
{
    struct iphdr *ip = ipv4_of(ctx);

    if (!ip || ip->protocol != IPPROTO_TCP)
        return XDP_PASS;

    struct tcphdr *tcp = (void *)ip + ip->ihl * 4;

    if ((void *)(tcp + 1) > END(ctx) || !tcp->syn)
        return XDP_PASS;

    __u32 length = tcp->doff * 4;

#pragma clang loop unroll(disable)
    for (__u32 at = sizeof(*tcp), round = 0; round < 40 && at + 4 <= length; round++) {
        __u8 *option = (__u8 *)tcp + (at & 63);

        if ((void *)(option + 4) > END(ctx) || option[0] == 0)
            break;
        if (option[0] == 2 && option[1] == 4) {
            __be32 old = *(__be16 *)(option + 2), new = bpf_htons(MOST);

            if (bpf_ntohs(old) > MOST) {
                *(__be16 *)(option + 2) = new;
                tcp->check = fold(bpf_csum_diff(&old, 4, &new, 4, (__u16)~tcp->check));
            }
            return XDP_TX;
        }
        at += option[0] == 1 ? 1 : option[1] < 2 ? 2 : option[1];
    }
    return XDP_PASS;
}
