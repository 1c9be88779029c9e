/* Looks at every byte of a packet, for a signature. */
#include "xdp.h"

#define SIGNATURE 0x006162

SEC("xdp") int scan(struct xdp_md *ctx)
{
    __u8 *data = DATA(ctx);
    __u32 window = 0;

    for (int i = 0; i < 1514; i++) {
        if ((void *)(data + i + 1) > END(ctx))
            break;
        window = window << 8 | data[i];
        if ((window & 0xffffff) == SIGNATURE)
            return XDP_DROP;
    }
    return XDP_PASS;
}
