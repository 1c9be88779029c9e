/* CUBIC, RFC 9438, with C = 0.4 and beta = 0.7. */
#pragma once

struct cubic {
    /* When this stretch of congestion avoidance began, or zero. */
    __u64 epoch;
    /* The window at the curve's plateau, and the milliseconds from the epoch to there. */
    __u32 plateau;
    __u32 to_plateau;
    /* The window that Reno would have. */
    __u32 reno;
    __u32 reno_carry;
    __u32 carry;
};

/* The cube of the milliseconds in which the curve rises by one segment from its plateau. */
#define CUBIC_SCALE 2500000000ULL
/* Keeps a cube, times a segment's size, within 64 bits. */
#define CUBIC_LONGEST 100000

static __always_inline __u32 cube_root(__u64 value)
{
    __u64 root = 0;

#pragma nounroll
    for (__u64 step = 0; step < 17; step++) {
        __u64 guess = root | 1ULL << 16 >> step;

        if (guess * guess * guess <= value)
            root = guess;
    }
    return root;
}

static __always_inline __u32 cubic_curve(const struct cubic *cubic, __u64 elapsed, __u32 mss)
{
    __u64 time = elapsed / MILLISECONDS, to_plateau = cubic->to_plateau;
    __u64 away = time > to_plateau ? time - to_plateau : to_plateau - time;

    if (away > CUBIC_LONGEST)
        away = CUBIC_LONGEST;

    __u32 height = away * away * away * mss / CUBIC_SCALE;

    if (time > to_plateau)
        return cubic->plateau + height;
    return cubic->plateau - min(height, cubic->plateau);
}

static __always_inline void cubic_acked(struct tcp_connection *tcp, const struct tcp_ack *ack)
{
    struct cubic *cubic = (struct cubic *)tcp->congestion;

    /* Time in which the window goes unused must not count as time without loss. */
    if (!ack->may_grow) {
        cubic->epoch = 0;
        return;
    }

    __u32 bytes = slow_start(tcp, ack->bytes), cwnd = tcp->cwnd, mss = tcp->mss;

    if (bytes == 0)
        return;
    if (cubic->epoch == 0) {
        cubic->plateau = max(cubic->plateau, cwnd);
        cubic->to_plateau = cube_root((cubic->plateau - cwnd) * CUBIC_SCALE / max(mss, 1));
        cubic->reno = cwnd;
        cubic->epoch = ack->now;
    }

    /* 9/17 is 3 (1 - beta) / (1 + beta), which gives Reno's average window. */
    __u32 reno_growth = cubic->reno < cubic->plateau ? mss * 9 / 17 : mss;
    __u32 goal = cubic_curve(cubic, ack->now - cubic->epoch + round_trip(tcp), mss);
    __u32 growth = min(max(goal, cwnd) - cwnd, cwnd / 2);

    cubic->reno += share_of(tcp, reno_growth, bytes, &cubic->reno_carry);
    tcp->cwnd = max(cwnd + share_of(tcp, growth, bytes, &cubic->carry), cubic->reno);
}

static __always_inline __u32 cubic_threshold(struct tcp_connection *tcp)
{
    struct cubic *cubic = (struct cubic *)tcp->congestion;
    __u32 cwnd = tcp->cwnd;

    /* A flow that is losing ground gives way faster. */
    cubic->plateau = cwnd < cubic->plateau ? cwnd * 17 / 20 : cwnd;
    cubic->epoch = 0;
    return cwnd * 7 / 10;
}
