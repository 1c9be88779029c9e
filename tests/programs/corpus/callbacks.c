/* `bpf_loop`, nested, over bytes that helpers copy. */
#include "xdp.h"

struct walk {
    struct xdp_md *ctx;
    __u32 base, sum;
};

static long add_byte(__u32 index, struct walk *walk)
{
    __u8 byte;

    if (bpf_xdp_load_bytes(walk->ctx, walk->base + index, &byte, 1))
        return 1;
    walk->sum = walk->sum * 31 + byte;
    return 0;
}

static long add_block(__u32 index, struct walk *walk)
{
    walk->base = index * 16;
    return bpf_loop(16, add_byte, walk, 0) < 16;
}

SEC("xdp") int walk_blocks(struct xdp_md *ctx)
{
    struct walk walk = {ctx, 0, 0};
    __u32 length = bpf_xdp_get_buff_len(ctx);

    walk.sum += bpf_loop(length / 16 & 31, add_block, &walk, 0);
    walk.sum += bpf_loop(1, add_byte, &walk, 7);
    return bpf_xdp_store_bytes(ctx, length - 6, &walk.sum, sizeof(walk.sum)) ? XDP_DROP : XDP_PASS;
}
