/* A first-match firewall. Built with FLOWS, it also passes the replies to what it has passed. */
#include "classifier.h"

ARRAY(settings, struct firewall_settings, 1);

#ifdef FLOWS
#include "flows.h"

struct connection {
    struct life life;
    /* That of the rules that last passed it. */
    __u32 generation;
    __u16 opened_from, icmp_type;
};

/* Keys are tuples as they come from the outside. */
#define connections SIZED(connections, FLOWS)
MAP(connections, LRU_HASH, struct tuple, struct connection, FLOWS);

INLINE bool passes(struct xdp_md *ctx, const struct firewall_settings *rules,
                   const struct packet *packet)
{
    __u64 now = bpf_ktime_get_ns();
    __u32 side = side_of(ctx);
    struct packet quoted;
    struct tuple flow;
    bool has_flow = find_flow(ctx, packet, &quoted, &flow, now);
    struct tuple key = side == OUTSIDE ? flow : reversed(&flow);
    struct connection *known = has_flow ? bpf_map_lookup_elem(&connections, &key) : NULL;
    struct connection connection = {.opened_from = side, .icmp_type = packet->icmp_type};
    struct packet opener = *packet;
    bool is_known = false;

    /* Other ICMP has no ports, so all of it between two hosts would look like one flow. */
    if (rarely(is_icmp(packet)) && !packet->is_ping && !packet->is_error && packet->piece == WHOLE)
        has_flow = false;
    if (has_flow && known && known->life.expires > now) {
        if (!rarely(known->generation != rules->generation)) {
            keep_alive(&known->life, &rules->timeouts, packet, side, now);
            return true;
        }
        /* The rules have changed: the connection lasts if they would still let it open. */
        is_known = true;
        connection = *known;
        opener.tuple = connection.opened_from == OUTSIDE ? key : reversed(&key);
        opener.icmp_type = connection.icmp_type;
        opener.is_ping = opener.tuple.protocol == (opener.is_ipv6 ? IPPROTO_ICMPV6 : IPPROTO_ICMP);
        opener.piece = WHOLE;
    }
    if (!rules_pass(rules, &opener, connection.opened_from)) {
        if (is_known)
            bpf_map_delete_elem(&connections, &key);
        return false;
    }
    if (is_known || (has_flow && !packet->is_error && packet->piece != LATER_FRAGMENT)) {
        connection.generation = rules->generation;
        keep_alive(&connection.life, &rules->timeouts, packet, side, now);
        bpf_map_update_elem(&connections, &key, &connection, BPF_ANY);
    }
    return true;
}
#else
INLINE bool passes(struct xdp_md *ctx, const struct firewall_settings *rules,
                   const struct packet *packet)
{
    return rules_pass(rules, packet, side_of(ctx));
}
#endif

SEC("xdp") int firewall(struct xdp_md *ctx)
{
    const struct firewall_settings *rules = element(&settings, 0);
    struct packet packet;
    enum parsed parsed = parse(ctx, &packet);

    if (rarely(!rules || parsed == IS_MALFORMED))
        return XDP_DROP;
    if (rarely(parsed != PARSED))
        return parsed == IS_ARP || rules->passes_by_default ? XDP_PASS : XDP_DROP;
    return XDP_DROP + passes(ctx, rules, &packet);
}
