/* Reflects packets to their sender, with MAC addresses, IP addresses and ports swapped. */
#include "checksum.h"
#include "reflect.h"

INLINE void answer_ping(struct icmp *icmp, bool is_ipv6)
{
    __u8 reply = is_ipv6 ? ICMPV6_ECHO_REPLY : ICMP_ECHO_REPLY;

    correct(&icmp->check, difference(icmp->type, reply));
    icmp->type = reply;
}

SEC("xdp") int mirror(struct xdp_md *ctx)
{
    struct packet packet;
    enum parsed parsed = parse(ctx, &packet);

    if (parsed != PARSED)
        return parsed == IS_MALFORMED ? XDP_DROP : XDP_PASS;
    if (is_multicast(&packet, &packet.tuple.destination))
        return XDP_PASS;
    if (is_icmp(&packet) && packet.piece != LATER_FRAGMENT) {
        struct icmp *icmp = header_at(ctx, packet.transport, struct icmp);

        /* Neighbour discovery and errors are for whoever is behind the mirror. */
        if (!icmp || icmp->type != (packet.is_ipv6 ? ICMPV6_ECHO : ICMP_ECHO))
            return XDP_PASS;
        answer_ping(icmp, packet.is_ipv6);
    }
    return reflect(ctx, &packet);
}
