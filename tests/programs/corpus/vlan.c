/* Pops a frame's VLAN tag, or pushes one if it has none. */
#include "xdp.h"

SEC("xdp") int swap_tag(struct xdp_md *ctx)
{
    struct ethhdr *eth = DATA(ctx), saved;
    __be16 *tag = (void *)(eth + 1);

    if ((void *)(tag + 2) > END(ctx))
        return XDP_ABORTED;
    __builtin_memcpy(&saved, eth, sizeof(saved));

    int tagged =
        saved.h_proto == bpf_htons(ETH_P_8021Q) || saved.h_proto == bpf_htons(ETH_P_8021AD);

    if (bpf_xdp_adjust_head(ctx, tagged ? 4 : -4))
        return XDP_ABORTED;
    eth = DATA(ctx);
    tag = (void *)(eth + 1);
    if ((void *)(tag + 2) > END(ctx))
        return XDP_DROP;
    __builtin_memcpy(eth, &saved, 2 * ETH_ALEN);
    if (!tagged) {
        eth->h_proto = bpf_htons(ETH_P_8021Q);
        tag[0] = bpf_htons(42);
    }
    return XDP_PASS;
}
