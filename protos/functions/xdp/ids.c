/* Looks for thousands of patterns in each packet's payload, with one Aho-Corasick automaton. */
#include "packet.h"

/* The bytes read for each check of the packet's end. */
#define STRIDE 16

struct state {
    __u16 next[256];
};

ARRAY(settings, struct ids_settings, 1);
ARRAY(states, struct state, STATES);
ARRAY(findings, struct finding, STATES);
/* The packets that each pattern has decided, in the order of the rule file. */
ARRAY(hits, __u64, IDS_PATTERNS);

struct scan {
    __u32 state;
    /* States are numbered by the rank of what they match, so this is all there is to keep. */
    __u32 highest;
};

INLINE bool step(struct scan *scan, const __u8 *byte)
{
    const struct state *state = element(&states, scan->state);

    if (!state)
        return false;
    scan->state = state->next[*byte];
    if (scan->state > scan->highest)
        scan->highest = scan->state;
    return true;
}

INLINE __u32 highest_state(struct xdp_md *ctx, __u64 offset, __u64 payload_end)
{
    /* Kept out of registers, which the loop needs if a jumbo frame is to fit the cost limit. */
    volatile __u64 end = payload_end;
    struct scan scan = {};

#pragma nounroll
    while (offset + STRIDE <= end) {
        const __u8 *bytes = frame_at(ctx, offset, STRIDE);

        if (!bytes)
            break;
#pragma unroll
        for (int index = 0; index < STRIDE; index++)
            if (!step(&scan, bytes + index))
                return scan.highest;
        offset += STRIDE;
    }
#pragma nounroll
    for (__u64 count = 0; count < STRIDE && offset < end; count++) {
        const __u8 *byte = frame_at(ctx, offset++, 1);

        if (!byte || !step(&scan, byte))
            break;
    }
    return scan.highest;
}

SEC("xdp") int ids(struct xdp_md *ctx)
{
    const struct ids_settings *rules = element(&settings, 0);
    struct packet packet;

    if (!rules || !(rules->sides & side_of(ctx)))
        return XDP_PASS;

    enum parsed parsed = parse(ctx, &packet);

    if (parsed != PARSED)
        return parsed == IS_MALFORMED ? XDP_DROP : XDP_PASS;

    __u32 state = highest_state(ctx, payload_offset(ctx, &packet), packet.end);

    if (state < rules->first_match)
        return XDP_PASS;

    const struct finding *finding = element(&findings, state);

    if (!finding)
        return XDP_DROP;

    __u64 *count = element(&hits, finding->pattern);

    if (count)
        __sync_fetch_and_add(count, 1);
    return take_hop(finding->hop);
}
