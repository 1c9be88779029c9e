/* Moves both ends of the packet by amounts that it holds, and writes down what came of it. */
#include "xdp.h"

SEC("xdp") int resize(struct xdp_md *ctx)
{
    __u8 *data = DATA(ctx);
    __s8 results[3];

    if ((void *)(data + ETH_HLEN) > END(ctx))
        return XDP_DROP;

    int to = data[5] % 64, from = data[11] % 64;

    results[0] = bpf_xdp_adjust_head(ctx, from * 5 - 240);
    results[1] = bpf_xdp_adjust_tail(ctx, to * 3 - 100);
    results[2] = bpf_xdp_adjust_head(ctx, -to);
    return bpf_xdp_store_bytes(ctx, 2, results, sizeof(results)) ? XDP_ABORTED : XDP_PASS;
}
