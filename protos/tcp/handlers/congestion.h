/*
 * What a congestion controller is given. It defines three functions:
 *
 *   void congestion_acked(struct tcp_connection *tcp, const struct tcp_ack *ack);
 *       New data was acknowledged. Grows `tcp->cwnd`, if `ack->may_grow`.
 *   __u32 congestion_threshold(struct tcp_connection *tcp, int is_loss);
 *       Returns the window to fall back to, after a loss or an ECN mark. Once a round trip at most.
 *   int congestion_counts_marks(const struct tcp_connection *tcp);
 *       True to echo each mark as DCTCP does, and false to echo until CWR as RFC 3168 does.
 *
 * Windows are in bytes. `tcp->congestion` is the controller's own. Build tcp.c with
 * -DTCP_CONGESTION='"yours.h"' to use your own in the place of the stock ones.
 */
#pragma once

#include "base.h"

struct tcp_ack {
    __u64 now;
    __u32 bytes;
    /* It echoes a congestion mark. */
    int is_marked;
    /* The window is in use, and is not being reduced. */
    int may_grow;
};

/* Grows the window up to the threshold, and returns the bytes that are left over. */
static __always_inline __u32 slow_start(struct tcp_connection *tcp, __u32 bytes)
{
    __u32 cwnd = tcp->cwnd, ssthresh = tcp->ssthresh;
    __u32 growth = cwnd < ssthresh ? min(bytes, ssthresh - cwnd) : 0;

    tcp->cwnd = cwnd + growth;
    return bytes - growth;
}

/* The share of `growth`, over one window, that `bytes` have earned. `carry` keeps the fraction. */
static __always_inline __u32 share_of(const struct tcp_connection *tcp, __u32 growth, __u32 bytes,
                                      __u32 *carry)
{
    __u64 cwnd = max(tcp->cwnd, 1), earned = (__u64)growth * bytes + *carry;

    *carry = earned % cwnd;
    return earned / cwnd;
}

#ifdef TCP_CONGESTION
#include TCP_CONGESTION
#else
#include "cubic.h"
#include "dctcp.h"

static __always_inline int congestion_counts_marks(const struct tcp_connection *tcp)
{
    return tcp->settings.congestion == TCP_DCTCP;
}

static __always_inline void congestion_acked(struct tcp_connection *tcp, const struct tcp_ack *ack)
{
    if (tcp->settings.congestion == TCP_DCTCP)
        dctcp_acked(tcp, ack);
    else
        cubic_acked(tcp, ack);
}

static __always_inline __u32 congestion_threshold(struct tcp_connection *tcp, int is_loss)
{
    if (tcp->settings.congestion == TCP_DCTCP)
        return dctcp_threshold(tcp, is_loss);
    return cubic_threshold(tcp);
}
#endif
