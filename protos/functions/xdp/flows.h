/* Tells which flow a packet belongs to, fragments and ICMP errors included, and ages flows. */
#pragma once

#include "packet.h"

/* A map of flows is named for its size, so that a change of size starts a new one. */
#define JOIN(name, size) name##_##size
#define SIZED(name, size) JOIN(name, size)

struct datagram {
    struct weft_address source, destination;
    __u32 id, protocol;
};

struct datagram_ports {
    __u64 expires;
    struct ports ports;
    __u32 unused;
};

MAP(fragments, LRU_HASH, struct datagram, struct datagram_ports, 1024);

#define FRAGMENT_TIMEOUT (30 * SECOND)

/* Gives later fragments the ports of their first. False if that has not been seen. */
INLINE bool follow_fragments(const struct packet *packet, struct tuple *flow, __u64 now)
{
    struct datagram key = {flow->source, flow->destination, packet->fragment_id, flow->protocol};

    if (packet->piece == FIRST_FRAGMENT) {
        struct datagram_ports first = {.expires = now + FRAGMENT_TIMEOUT,
                                       .ports = {flow->source_port, flow->destination_port}};

        bpf_map_update_elem(&fragments, &key, &first, BPF_ANY);
        return true;
    }

    struct datagram_ports *first = bpf_map_lookup_elem(&fragments, &key);

    if (!first || first->expires < now)
        return false;
    flow->source_port = first->ports.source;
    flow->destination_port = first->ports.destination;
    return true;
}

/*
 * Sets `flow` to the tuple of the packet's flow, in the direction that the packet travels, and
 * fills in `quoted` for an ICMP error. False if the packet cannot be tied to any flow.
 */
INLINE bool find_flow(struct xdp_md *ctx, const struct packet *packet, struct packet *quoted,
                      struct tuple *flow, __u64 now)
{
    *flow = packet->tuple;
    *quoted = (struct packet){.is_ipv6 = packet->is_ipv6};
    if (rarely(packet->is_error)) {
        quoted->network = packet->transport + sizeof(struct icmp);
        if (!parse_ip(ctx, quoted) || !parse_transport(ctx, quoted))
            return false;
        *flow = reversed(&quoted->tuple);
        return quoted->piece != LATER_FRAGMENT && quoted->transport + 8 <= packet->end &&
               same_address(&flow->destination, &packet->tuple.destination);
    }
    return packet->piece == WHOLE || follow_fragments(packet, flow, now);
}

struct life {
    __u64 expires;
    /* The sides that have sent anything, and those that have sent a FIN. */
    __u32 heard, finished;
};

#define BOTH_SIDES (OUTSIDE | INSIDE)

/* An ICMP error says nothing about whether its flow is alive (RFC 5508). */
INLINE void keep_alive(struct life *life, const struct timeouts *timeouts,
                       const struct packet *packet, __u32 side, __u64 now)
{
    if (rarely(packet->is_error))
        return;
    if (packet->tuple.protocol != IPPROTO_TCP) {
        bool is_udp = packet->tuple.protocol == IPPROTO_UDP;

        life->expires = now + (is_udp ? timeouts->udp : timeouts->other);
        return;
    }

    __u32 heard = life->heard | side;
    __u32 finished = is_syn(packet) ? 0 : life->finished;

    if (packet->tcp_flags & TCP_FIN)
        finished |= side;

    /* A reset may be forged, so the next ordinary segment undoes it (RFC 7857). */
    bool is_open = heard == BOTH_SIDES && finished != BOTH_SIDES && !(packet->tcp_flags & TCP_RST);

    *life =
        (struct life){now + (is_open ? timeouts->tcp : timeouts->tcp_transitory), heard, finished};
}
