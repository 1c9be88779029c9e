/* A tenant's own congestion control for tcp.c: Reno, RFC 5681. */
#pragma once

static __always_inline void congestion_acked(struct tcp_connection *tcp, const struct tcp_ack *ack)
{
    if (!ack->may_grow)
        return;

    __u32 rest = slow_start(tcp, ack->bytes);

    tcp->cwnd += share_of(tcp, tcp->mss, rest, (__u32 *)&tcp->congestion[0]);
}

static __always_inline __u32 congestion_threshold(struct tcp_connection *tcp, int is_loss)
{
    (void)is_loss;
    return tcp->cwnd / 2;
}

static __always_inline int congestion_counts_marks(const struct tcp_connection *tcp)
{
    (void)tcp;
    return 0;
}
