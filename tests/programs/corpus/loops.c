/* Loops in a row, nested and with calls; 32-bit counters; and remainders as indices. */
#include "xdp.h"

struct table {
    __u32 cells[10][10];
    __u64 buckets[13];
};

const volatile __u32 bucket_count = 13;

MAP(tables, ARRAY, __u32, struct table, 1);

static __noinline __u32 mix(__u32 hash, __u32 value)
{
    return (hash ^ value) * 16777619;
}

static __noinline __u32 digest(const __u8 *bytes, __u32 count)
{
    __u32 hash = 2166136261;

#pragma clang loop unroll(disable)
    for (__u32 i = 0; i < count && i < 32; i++)
        hash = mix(hash, bytes[i]);
    return hash;
}

SEC("xdp") int churn(struct xdp_md *ctx)
{
    __u8 *data = DATA(ctx), copy[32];
    __u32 zero = 0, total = 0;
    struct table *table = bpf_map_lookup_elem(&tables, &zero);

    if (!table || (void *)(data + sizeof(copy)) > END(ctx))
        return XDP_DROP;
#pragma clang loop unroll(disable)
    for (__u32 i = 0; i < sizeof(copy); i++)
        copy[i] = data[i] + 1;
#pragma clang loop unroll(disable)
    for (int i = sizeof(copy) - 1; i >= 0; i--)
        total += copy[i] * i;
#pragma clang loop unroll(disable)
    for (int row = 0; row < 10; row++)
#pragma clang loop unroll(disable)
        for (int column = 0; column < 10; column++)
            total += table->cells[row][column] += copy[row + column];

    __u32 hash = digest(copy, data[5]);

    table->buckets[hash % bucket_count]++;
    *(__u32 *)data = total + hash;
    return XDP_PASS;
}
