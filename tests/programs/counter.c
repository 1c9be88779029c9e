/* Counts packets, in versions that differ by these macros. */
#include "xdp.h"

#ifndef STEP
#define STEP 1
#endif
#ifndef ENTRIES
#define ENTRIES 1
#endif

struct tally {
    __u64 packets;
    __u32 verdict;
    __u8 note[4];
};

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __type(key, __u32);
    __type(value, struct tally);
    __uint(max_entries, ENTRIES);
#ifdef SHARED
    __uint(pinning, LIBBPF_PIN_BY_NAME);
#endif
} tallies SEC(".maps");

#ifdef MIGRATE
MAP(wider, HASH, __u64, __u64, 8);
#endif

SEC("xdp") int count(struct xdp_md *ctx)
{
    struct tally *tally = bpf_map_lookup_elem(&tallies, &(__u32){0});

    if (!tally || !ipv4_of(ctx))
        return XDP_PASS;
    tally->packets += STEP;
#ifdef MIGRATE
    bpf_map_update_elem(&wider, &(__u64){0}, &tally->packets, BPF_NOEXIST);
#endif
    return tally->verdict ?: XDP_PASS;
}
