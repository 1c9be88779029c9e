/* Decides what data a connection sends next: what is lost first, and then what is new. */
#pragma once

#include "ranges.h"
#include "stream.h"

/* A paced sender may run this far ahead of its rate. Paths faster than that are not paced. */
#define PACING_SLACK (1 * MILLISECONDS)

struct plan {
    /* The sequence numbers to send. Our FIN has one too. */
    struct span span;
    /* The bytes that are taken to be in the network. */
    __u32 pipe;
    /* There may be more to send once this has gone. */
    int has_more;
    int is_paced;
};

/* Sets the pipe, and the span to the first stretch that is lost and not yet sent again. */
static __always_inline void find_hole(struct tcp_connection *tcp, struct plan *plan)
{
    __u32 from = later(tcp->resent, tcp->snd_una), lost = later(tcp->lost, from);
    __u32 gone = tcp->duplicates * tcp->mss;

    if (tcp->phase < TCP_FAST_RECOVERY)
        from = lost = tcp->snd_una;
    plan->span = (struct span){from, lost};
    gone += lost - from;
    for_each_range (place, &tcp->sending.ranges) {
        struct span sacked = span_at(&tcp->sending.ranges, place);
        struct span counted = {later(sacked.start, from), earlier(sacked.end, lost)};

        gone += sacked.end - sacked.start;
        if (!before(counted.start, counted.end))
            continue;
        gone -= counted.end - counted.start;
        plan->span.end = earlier(plan->span.end, counted.start);
        if (counted.start == from) {
            tcp->resent = counted.end;
            plan->has_more = 1;
        }
    }
    plan->pipe -= min(gone, plan->pipe);
}

/* The pacing rate, in bytes for each round trip. It leaves the window room to grow. */
static __always_inline __u64 paced_window(const struct tcp_connection *tcp)
{
    __u64 cwnd = max(tcp->cwnd, 1);

    return cwnd < tcp->ssthresh ? 2 * cwnd : cwnd + cwnd / 4;
}

/* The most bytes that the congestion window and the pacing rate let go now. */
static __always_inline __u32 allowance(const struct weft_ctx *ctx, struct tcp_connection *tcp,
                                       struct plan *plan)
{
    __u32 allowed = tcp->cwnd - min(plan->pipe, tcp->cwnd);
    __u64 rtt = round_trip(tcp);

    if (rtt > PACING_SLACK) {
        plan->is_paced = tcp->paced_until > ctx->now + PACING_SLACK;
        allowed = min(allowed, max(paced_window(tcp) * PACING_SLACK / rtt, 2 * tcp->mss));
        if (plan->is_paced)
            allowed = 0;
    }
    return tcp->todo & TCP_DO_PROBE ? max(allowed, tcp->mss) : allowed;
}

/* `size` is the most payload in one packet, and `wants_fin` was read before the stream's tail. */
static __always_inline struct plan plan_data(const struct weft_ctx *ctx, struct tcp_connection *tcp,
                                             __u32 size, int wants_fin)
{
    __u32 tail = written(tcp), una = tcp->snd_una, next = tcp->snd_nxt;
    __u32 last = tail + (wants_fin != 0);
    struct plan plan = {.span = {next, next}, .pipe = next - una};

    if (una == last)
        return plan;
    if (tcp->phase | tcp->sending.ranges.count | tcp->duplicates)
        find_hole(tcp, &plan);
    if (plan.has_more)
        return plan;
    if (plan.span.start == plan.span.end) {
        __u32 edge = later(una + tcp->snd_wnd, next);

        /* A FIN needs no room in the window. */
        plan.span = (struct span){next, before(edge, tail) ? edge : last};
        if (plan.span.end == next && tcp->todo & TCP_DO_PROBE)
            plan.span.start = next - min(next - una, size);
    }

    __u32 start = plan.span.start, wanted = earlier(plan.span.end, tail) - start;

    if (before(tail, start) || wanted == 0)
        return plan;

    __u32 most =
        min(min(allowance(ctx, tcp, &plan), ctx->room * size), reach(&tcp->sending, start));

    /* Only whole segments go, unless that is all there is, or the window will open no further. */
    if (wanted > most || (start == next && start + wanted != tail && next != una)) {
        __u32 whole = min(wanted, most) / max(size, 1) * size;

        plan.span.end = start + whole;
        plan.has_more = whole > 0;
    } else if (start != next) {
        plan.has_more = 1;
    }
    return plan;
}

/* Records that the plan's data has gone. */
static __always_inline void record_data(const struct weft_ctx *ctx, struct tcp_connection *tcp,
                                        const struct plan *plan, __u32 size)
{
    __u32 length = plan->span.end - plan->span.start;
    __u64 rtt = round_trip(tcp), now = ctx->now;

    if (plan->span.start != tcp->snd_nxt) {
        if (tcp->phase >= TCP_FAST_RECOVERY && plan->span.start == later(tcp->resent, tcp->snd_una))
            tcp->resent = plan->span.end;
        if (!before(tcp->snd_una, tcp->check_resent) && after(tcp->resent, tcp->snd_una)) {
            tcp->check_at = tcp->features & TCP_HAS_SACK ? short_time(now) : 0;
            tcp->check_next = tcp->snd_nxt;
            tcp->check_resent = tcp->resent;
        }
        tcp->retransmissions += (length + size - 1) / max(size, 1);
        /* Karn's rule: the acknowledgement could be of either copy. */
        tcp->timed_at = 0;
    } else {
        if (tcp->snd_una == tcp->snd_nxt)
            tcp->timeout_at = tcp->backoff = 0;
        if (tcp->timed_at == 0) {
            tcp->timed_end = plan->span.end;
            weft_barrier();
            tcp->timed_at = now;
        }
        tcp->snd_nxt = plan->span.end;
    }
    if (2 * (plan->pipe + length) >= tcp->cwnd)
        tcp->limited_until = tcp->snd_nxt;
    if (rtt > PACING_SLACK) {
        __u64 from = tcp->paced_until > now ? tcp->paced_until : now;

        tcp->paced_until = from + rtt * length / paced_window(tcp);
    }
    tcp->probe_at = 0;
}
