/* Goes from program to program through an array, until Linux's limit stops it. */
#include "xdp.h"

int again(struct xdp_md *ctx);
int stamp(struct xdp_md *ctx);

struct {
    __uint(type, BPF_MAP_TYPE_PROG_ARRAY);
    __uint(max_entries, 4);
    __type(key, __u32);
    __array(values, int(struct xdp_md *));
} next SEC(".maps") = {.values = {[0] = again, [2] = stamp}};

SEC("xdp") int dispatch(struct xdp_md *ctx)
{
    __u8 *data = DATA(ctx);

    if ((void *)(data + ETH_HLEN) > END(ctx))
        return XDP_ABORTED;
    bpf_tail_call(ctx, &next, data[5] % 5);
    return XDP_DROP;
}

SEC("xdp") int again(struct xdp_md *ctx)
{
    __u8 *data = DATA(ctx);

    if ((void *)(data + 1) <= END(ctx))
        data[0]++;
    bpf_tail_call(ctx, &next, 0);
    return XDP_PASS;
}

SEC("xdp") int stamp(struct xdp_md *ctx)
{
    return bpf_xdp_store_bytes(ctx, 6, "weft", 4) ? XDP_ABORTED : XDP_TX;
}
