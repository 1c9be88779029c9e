/* Variables of every section, and each atomic operation. */
#include "xdp.h"

const volatile __u32 threshold = 100;
__u64 generation = 1000;
__u64 sizes[16];
static __u32 last_length;
static __u64 bits;

SEC("xdp") int record(struct xdp_md *ctx)
{
    __u32 length = END(ctx) - DATA(ctx);
    __u64 *out = DATA(ctx);

    __sync_fetch_and_add(&sizes[length / 100 & 15], 1);
    if ((void *)(out + 5) > END(ctx))
        return XDP_DROP;
    out[0] = __sync_lock_test_and_set(&generation, generation + length);
    out[1] = __sync_fetch_and_or(&bits, 1ULL << length % 64);
    out[2] = __sync_fetch_and_xor(&bits, out[0]) ^ __sync_fetch_and_and(&bits, ~out[3]);
    out[3] = __sync_val_compare_and_swap(&sizes[15], 0, length) + sizes[0];
    out[4] = last_length ? out[0] / last_length + out[2] % last_length : 0;
    last_length = length;
    return length > threshold ? XDP_PASS : XDP_TX;
}
