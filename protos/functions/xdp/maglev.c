/*
 * Maglev load balancing (Eisenbud et al., NSDI 2016). A consistent hash picks the backend of a new
 * flow, and a table of flows keeps it there for as long as that backend is listed.
 */
#include "flows.h"
#include "rewrite.h"

struct flow {
    /* For replies, this holds the service's address and port. */
    struct backend backend;
    __u64 last_seen;
    /* That of the rules that last listed the backend. */
    __u32 generation;
    __u32 is_reply;
};

ARRAY(settings, struct maglev_settings, 1);
MAP(services, HASH, struct endpoint, struct service, SERVICES);
PAGED_ARRAY(slots, __u16, SLOTS);
ARRAY(backends, struct backend, BACKENDS);
/* Gives the place in `backends`. */
MAP(members, HASH, struct member, __u32, BACKENDS);

#define flows SIZED(flows, FLOWS)
MAP(flows, LRU_HASH, struct tuple, struct flow, FLOWS);

INLINE __u64 mix(__u64 hash, __u64 word)
{
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 29;
}

/* It has no secret, so that balancers with the same rules make the same choices. */
INLINE __u32 hash_of(const struct tuple *tuple)
{
    __u64 hash = mix(mix(0, tuple->source.words[0]), tuple->source.words[1]);

    return mix(mix(hash, tuple->source_port), tuple->destination.words[1]) >> 32;
}

INLINE const struct backend *choose(const struct service *service, const struct tuple *tuple)
{
    __u64 slot = service->first_slot + ((__u64)hash_of(tuple) * service->slots >> 32);
    const __u16 *place = paged_element(&slots, slot, sizeof(*place));

    return place && service->slots ? element(&backends, *place) : NULL;
}

/* The backend as the present rules have it, if they do. */
INLINE const struct backend *still_listed(const struct endpoint *service, const struct flow *flow)
{
    struct member member = {*service, {flow->backend.address, flow->backend.port, 0, {}}};
    const __u32 *place = bpf_map_lookup_elem(&members, &member);

    return place ? element(&backends, *place) : NULL;
}

INLINE void remember(const struct tuple *request, const struct flow *flow)
{
    struct tuple reply = reversed(request);
    struct flow back = {.backend = {.address = reply.source, .port = reply.source_port},
                        .last_seen = flow->last_seen,
                        .is_reply = true};

    bpf_map_update_elem(&flows, request, flow, BPF_ANY);
    reply.source = flow->backend.address;
    reply.source_port = flow->backend.port;
    if (!flow->backend.is_direct)
        bpf_map_update_elem(&flows, &reply, &back, BPF_ANY);
}

enum outcome { BALANCED, NOT_A_SERVICE, NO_BACKEND };

INLINE enum outcome balance(const struct maglev_settings *rules, const struct packet *packet,
                            const struct tuple *tuple, __u64 now, struct flow *flow)
{
    struct flow *known = bpf_map_lookup_elem(&flows, tuple);
    bool stays = false;

    if (known && now - known->last_seen < rules->timeout) {
        *flow = *known;
        if (flow->is_reply) {
            known->last_seen = now;
            return BALANCED;
        }

        bool is_current = flow->generation == (__u32)rules->generation;

        /* Once a second a flow takes the long way, which keeps its replies' entry alive too. */
        if (is_current && now - flow->last_seen < SECOND)
            return BALANCED;
        stays = !is_syn(packet);
    }

    struct endpoint name = {tuple->destination, tuple->destination_port, tuple->protocol, {}};
    const struct service *service = bpf_map_lookup_elem(&services, &name);

    if (!service)
        return NOT_A_SERVICE;

    const struct backend *backend = stays ? still_listed(&name, flow) : NULL;

    if (!backend && !(backend = choose(service, tuple)))
        return NO_BACKEND;
    *flow = (struct flow){*backend, now, rules->generation, false};
    if (!packet->is_error)
        remember(tuple, flow);
    return BALANCED;
}

SEC("xdp") int maglev(struct xdp_md *ctx)
{
    const struct maglev_settings *rules = element(&settings, 0);
    __u64 now = bpf_ktime_get_ns();
    struct packet packet, quoted;
    enum parsed parsed = parse(ctx, &packet);
    struct flow flow = {};
    struct tuple tuple;

    if (rarely(!rules || parsed != PARSED))
        return parsed == IS_ARP || parsed == IS_FOREIGN ? XDP_PASS : XDP_DROP;
    if (!find_flow(ctx, &packet, &quoted, &tuple, now))
        return XDP_PASS;

    enum outcome outcome = balance(rules, &packet, &tuple, now, &flow);

    if (outcome != BALANCED)
        return outcome == NOT_A_SERVICE ? XDP_PASS : XDP_DROP;
    if (!flow.backend.is_direct)
        translate(ctx, &packet, &quoted, flow.is_reply ? SOURCE : DESTINATION,
                  &flow.backend.address, flow.backend.port);
    return send_to(ctx, &flow.backend.target);
}
