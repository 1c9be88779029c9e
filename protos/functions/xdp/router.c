/* Routes by the longest prefix of the destination. */
#include "checksum.h"
#include "packet.h"

struct prefix4 {
    __u32 length;
    __be32 address;
};

struct prefix6 {
    __u32 length;
    struct in6_addr address;
};

#define PREFIXES(name, key_type, entries)                                                          \
    struct {                                                                                       \
        __uint(type, BPF_MAP_TYPE_LPM_TRIE);                                                       \
        __uint(map_flags, BPF_F_NO_PREALLOC);                                                      \
        __type(key, key_type);                                                                     \
        __type(value, struct target);                                                              \
        __uint(max_entries, entries);                                                              \
    } name SEC(".maps")

ARRAY(settings, struct router_settings, 1);
PREFIXES(routes4, struct prefix4, ROUTES);
PREFIXES(routes6, struct prefix6, ROUTES / 4);

INLINE int route_ipv4(struct xdp_md *ctx, struct iphdr *ip)
{
    struct prefix4 key = {32, ip->daddr};
    const struct target *target = bpf_map_lookup_elem(&routes4, &key);

    if (!target || ip->ttl <= 1)
        return XDP_DROP;
    correct(&ip->check, difference(ip->ttl, ip->ttl - 1));
    ip->ttl--;
    return send_to(ctx, target);
}

INLINE int route_ipv6(struct xdp_md *ctx, struct ipv6hdr *ip)
{
    struct prefix6 key = {128, ip->daddr};
    const struct target *target = bpf_map_lookup_elem(&routes6, &key);

    if (!target || ip->hop_limit <= 1)
        return XDP_DROP;
    ip->hop_limit--;
    return send_to(ctx, target);
}

/* Neighbour discovery is ignored unless its hop limit is untouched (RFC 4861). */
INLINE bool stays_on_link(struct xdp_md *ctx, const struct packet *packet)
{
    const __u8 *type = header_at(ctx, packet->transport, __u8);

    if (is_multicast(packet, &packet->tuple.destination))
        return true;
    if (!packet->is_ipv6)
        return false;
    if ((packet->tuple.destination.words[0] & bpf_htons(0xffc0)) == bpf_htons(0xfe80))
        return true;
    return is_icmp(packet) && packet->piece == WHOLE && type && *type >= 133 && *type <= 137;
}

SEC("xdp") int router(struct xdp_md *ctx)
{
    const struct router_settings *rules = element(&settings, 0);
    struct packet packet;

    if (!rules || !(rules->sides & side_of(ctx)))
        return XDP_PASS;

    enum parsed parsed = parse_network(ctx, &packet);

    if (parsed != PARSED)
        return parsed == IS_MALFORMED ? XDP_DROP : XDP_PASS;
    if (stays_on_link(ctx, &packet))
        return XDP_PASS;
    if (packet.is_ipv6) {
        struct ipv6hdr *ip = header_at(ctx, packet.network, struct ipv6hdr);

        return ip ? route_ipv6(ctx, ip) : XDP_DROP;
    }

    struct iphdr *ip = header_at(ctx, packet.network, struct iphdr);

    return ip ? route_ipv4(ctx, ip) : XDP_DROP;
}
