/* Keeps a word in front of the packet while its head moves. */
#include "xdp.h"

SEC("xdp") int annotate(struct xdp_md *ctx)
{
    __u8 *data = DATA(ctx);
    __s8 results[3] = {};

    if ((void *)(data + 1) > END(ctx))
        return XDP_DROP;
    results[0] = bpf_xdp_adjust_meta(ctx, -data[0]);

    __u32 *meta = (void *)(long)ctx->data_meta;

    if ((void *)(meta + 2) <= DATA(ctx))
        meta[0] = 0x11223344;
    bpf_xdp_adjust_head(ctx, -2);
    meta = (void *)(long)ctx->data_meta;
    if ((void *)(meta + 2) <= DATA(ctx)) {
        results[1] = meta[0];
        results[2] = meta[1];
    }
    return bpf_xdp_store_bytes(ctx, 0, results, sizeof(results)) ? XDP_ABORTED : XDP_PASS;
}
