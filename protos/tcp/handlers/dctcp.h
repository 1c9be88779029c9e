/* DCTCP, RFC 8257, with a gain of 1/16. */
#pragma once

#define DCTCP_ONE 1024

struct dctcp {
    /* One less alpha, so that zeros are the cautious start: all of the bytes are marked. */
    __u32 unmarked_share;
    /* What has been acknowledged in this window, and how much of it was marked. */
    __u32 bytes;
    __u32 marked;
    __u32 window;
    __u32 carry;
};

static __always_inline void dctcp_acked(struct tcp_connection *tcp, const struct tcp_ack *ack)
{
    struct dctcp *dctcp = (struct dctcp *)tcp->congestion;
    __u32 bytes = dctcp->bytes + ack->bytes;
    __u32 marked = dctcp->marked + (ack->is_marked ? ack->bytes : 0);

    if (bytes >= dctcp->window) {
        __u32 share = (__u64)(bytes - marked) * DCTCP_ONE / max(bytes, 1);

        dctcp->unmarked_share = (15 * dctcp->unmarked_share + share + 15) / 16;
        dctcp->window = tcp->snd_nxt - tcp->snd_una;
        bytes = marked = 0;
    }
    dctcp->bytes = bytes;
    dctcp->marked = marked;
    if (ack->may_grow) {
        __u32 rest = slow_start(tcp, ack->bytes);

        tcp->cwnd += share_of(tcp, tcp->mss, rest, &dctcp->carry);
    }
}

static __always_inline __u32 dctcp_threshold(struct tcp_connection *tcp, int is_loss)
{
    const struct dctcp *dctcp = (struct dctcp *)tcp->congestion;
    __u64 alpha = is_loss ? DCTCP_ONE : DCTCP_ONE - dctcp->unmarked_share;

    return tcp->cwnd - tcp->cwnd * alpha / (2 * DCTCP_ONE);
}
