/* Reports packets through a ring buffer, a perf event array and the log, and redirects them. */
#include "xdp.h"

struct event {
    __u32 length;
    __u8 start[12];
};

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 4096);
} ring SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY);
    __uint(key_size, sizeof(__u32));
    __uint(value_size, sizeof(__u32));
} samples SEC(".maps");

MAP(devices, DEVMAP, __u32, __u32, 4);

SEC("xdp") int report(struct xdp_md *ctx)
{
    __u32 length = END(ctx) - DATA(ctx);
    struct event *event = bpf_ringbuf_reserve(&ring, sizeof(*event), 0);

    if (!event)
        return XDP_DROP;
    event->length = length;
    if (length % 2 || bpf_xdp_load_bytes(ctx, 0, event->start, sizeof(event->start)))
        bpf_ringbuf_discard(event, 0);
    else
        bpf_ringbuf_submit(event, 0);
    if (bpf_ringbuf_output(&ring, &length, sizeof(length), 0))
        return XDP_ABORTED;
    bpf_perf_event_output(ctx, &samples, 6ULL << 32 | BPF_F_CURRENT_CPU, &length, sizeof(length));
    if (length == 99 && bpf_ktime_get_ns() && bpf_get_prandom_u32() + 1ULL)
        bpf_printk("%u bytes, %d %x\n", length, -1, 255);
    return length > 1000 ? bpf_redirect(7, 0) : bpf_redirect_map(&devices, length & 3, XDP_PASS);
}
