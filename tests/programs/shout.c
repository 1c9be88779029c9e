/* UDP that delivers the first byte of each datagram in upper case. */
#include <weft.h>

#undef WEFT_ON_RX
#define WEFT_ON_RX static __always_inline
#include "udp.c"

SEC("weft/rx") int shout(const struct weft_ctx *ctx)
{
    struct udp_header *udp = weft_header(ctx, struct udp_header);
    char *first = weft_at(ctx, sizeof(*udp), 1);

    if (!udp || !first || *first < 'a' || *first > 'z')
        return udp_receive(ctx);
    if (!checksum_is_right(ctx, udp))
        return WEFT_DROP;
    *first -= 'a' - 'A';
    return deliver(ctx, weft_ntohs(udp->destination), weft_ntohs(udp->source), 0,
                   weft_length(ctx) - sizeof(*udp));
}
