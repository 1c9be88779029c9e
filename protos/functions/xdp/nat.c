/*
 * Translates IPv4 addresses and ports. Mapping and filtering are endpoint-independent, a host
 * always gets the same public address, and inside hosts can reach each other's (RFC 4787).
 */
#define IPV4_ONLY
#include "flows.h"
#include "rewrite.h"

/* How many ports are tried for a new binding. */
#define ATTEMPTS 128
/* A prime above any number of ports, so that steps of it visit them all. */
#define STRIDE 1000003

struct binding {
    struct nat_endpoint inside;
    struct life life;
};

ARRAY(settings, struct nat_settings, 1);
/* Holds each forwarded port under both of its names. */
MAP(forwards, HASH, struct nat_endpoint, struct nat_endpoint, 2 * FORWARDS);

/* `bindings` has the truth. `names` only points there, so either may forget an entry first. */
#define bindings SIZED(bindings, FLOWS)
#define names SIZED(names, FLOWS)
MAP(bindings, LRU_HASH, struct nat_endpoint, struct binding, FLOWS);
MAP(names, LRU_HASH, struct nat_endpoint, struct nat_endpoint, FLOWS);

struct nat {
    const struct nat_settings *rules;
    const struct packet *packet;
    __u64 now;
};

INLINE bool is_public(const struct nat_settings *rules, __be32 address)
{
    return bpf_ntohl(address) - rules->first_address < rules->addresses;
}

INLINE bool is_inside(const struct nat_settings *rules, __be32 address)
{
    return (bpf_ntohl(address) & rules->inside_mask) == rules->inside;
}

INLINE bool find_forward(const struct nat *nat, const struct nat_endpoint *name,
                         struct nat_endpoint *other)
{
    const struct nat_endpoint *found;

    if (!nat->rules->has_forwards || !(found = bpf_map_lookup_elem(&forwards, name)))
        return false;
    *other = *found;
    return true;
}

INLINE struct binding *live_binding(const struct nat *nat, const struct nat_endpoint *public)
{
    struct binding *binding = bpf_map_lookup_elem(&bindings, public);

    return binding && binding->life.expires > nat->now ? binding : NULL;
}

/* Keeps the host's own port if it can, and otherwise draws one at random (RFC 6056). */
INLINE bool bind(const struct nat *nat, const struct nat_endpoint *inside,
                 struct nat_endpoint *public)
{
    const struct nat_settings *rules = nat->rules;
    __u32 address = rules->first_address + bpf_ntohl(inside->address) % rules->addresses;
    __u32 offset = bpf_ntohs(inside->port) - rules->first_port;
    __u32 draw = bpf_get_prandom_u32() >> 8;
    struct binding binding = {.inside = *inside};
    struct nat_endpoint owner;

    *public = (struct nat_endpoint){bpf_htonl(address), 0, inside->protocol, OUTSIDE};
#pragma nounroll
    for (__u64 attempt = 0; attempt < ATTEMPTS; attempt++) {
        if (offset < rules->ports) {
            public->port = bpf_htons(rules->first_port + offset);
            if (!live_binding(nat, public) && !find_forward(nat, public, &owner)) {
                keep_alive(&binding.life, &rules->timeouts, nat->packet, INSIDE, nat->now);
                return !bpf_map_update_elem(&bindings, public, &binding, BPF_ANY) &&
                       !bpf_map_update_elem(&names, inside, public, BPF_ANY);
            }
        }
        draw += STRIDE;
        offset = draw % rules->ports;
    }
    return false;
}

INLINE bool public_name(const struct nat *nat, const struct nat_endpoint *inside,
                        struct nat_endpoint *public)
{
    if (find_forward(nat, inside, public))
        return true;

    const struct nat_endpoint *name = bpf_map_lookup_elem(&names, inside);

    if (name) {
        *public = *name;

        struct binding *binding = live_binding(nat, public);
        struct nat_endpoint owner;

        if (binding && binding->inside.address == inside->address &&
            binding->inside.port == inside->port && is_public(nat->rules, public->address) &&
            !find_forward(nat, public, &owner)) {
            keep_alive(&binding->life, &nat->rules->timeouts, nat->packet, INSIDE, nat->now);
            return true;
        }
    }
    return !nat->packet->is_error && bind(nat, inside, public);
}

INLINE bool inside_name(const struct nat *nat, const struct nat_endpoint *public,
                        struct nat_endpoint *inside)
{
    if (find_forward(nat, public, inside))
        return true;

    struct binding *binding = live_binding(nat, public);

    if (!binding)
        return false;
    /* Only the inside keeps a UDP binding open, so that a stranger cannot. */
    if (public->protocol == IPPROTO_TCP)
        keep_alive(&binding->life, &nat->rules->timeouts, nat->packet, OUTSIDE, nat->now);
    *inside = binding->inside;
    return true;
}

/* A ping has a port at one end only: the one that asks. */
INLINE bool has_port(const struct packet *packet, const struct packet *quoted, enum end end)
{
    const struct packet *subject = packet->is_error ? quoted : packet;

    if (subject->tuple.protocol != IPPROTO_ICMP)
        return subject->tuple.protocol == IPPROTO_TCP || subject->tuple.protocol == IPPROTO_UDP;
    if (subject->piece == LATER_FRAGMENT)
        return true;
    return subject->is_ping &&
           (subject->icmp_type == ICMP_ECHO) == ((end == SOURCE) != packet->is_error);
}

SEC("xdp") int nat(struct xdp_md *ctx)
{
    struct packet packet, quoted;
    struct nat nat = {element(&settings, 0), &packet, bpf_ktime_get_ns()};
    enum parsed parsed = parse(ctx, &packet);

    if (rarely(!nat.rules || parsed != PARSED))
        return parsed == IS_ARP || parsed == IS_FOREIGN ? XDP_PASS : XDP_DROP;

    __be32 source = to_ipv4(&packet.tuple.source), destination = to_ipv4(&packet.tuple.destination);
    bool enters = is_public(nat.rules, destination);
    bool leaves = side_of(ctx) == INSIDE && is_inside(nat.rules, source);

    /* What stays on the inside network keeps its addresses. */
    if (!enters && (!leaves || !source || is_multicast(&packet, &packet.tuple.destination) ||
                    (nat.rules->inside_mask && is_inside(nat.rules, destination))))
        return XDP_PASS;

    struct tuple flow;
    struct nat_endpoint public = {}, inside = {};

    if (!find_flow(ctx, &packet, &quoted, &flow, nat.now))
        return XDP_DROP;
    if (enters) {
        struct nat_endpoint name = {destination, flow.destination_port, flow.protocol, OUTSIDE};

        if (!has_port(&packet, &quoted, DESTINATION) || !inside_name(&nat, &name, &inside))
            return XDP_DROP;
    }
    if (leaves) {
        struct nat_endpoint name = {to_ipv4(&flow.source), flow.source_port, flow.protocol, INSIDE};

        if (!has_port(&packet, &quoted, SOURCE) || !public_name(&nat, &name, &public))
            return XDP_DROP;

        struct weft_address address = from_ipv4(public.address);

        translate(ctx, &packet, &quoted, SOURCE, &address, public.port);
    }
    if (!enters)
        return XDP_PASS;

    struct weft_address address = from_ipv4(inside.address);

    translate(ctx, &packet, &quoted, DESTINATION, &address, inside.port);
    return side_of(ctx) == INSIDE ? bounce(ctx) : XDP_PASS;
}
