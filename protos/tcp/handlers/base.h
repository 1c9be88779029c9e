/* The maps, the header, and what every handler starts from. */
#pragma once

#include <weft.h>

#include "tcp_layout.h"

/* A power of two. Slot 0 holds no connection. */
#ifndef TCP_CONNECTIONS
#define TCP_CONNECTIONS 1024
#endif

#define PROTOCOL_TCP 6
#define MICROSECONDS 1000ULL
#define MILLISECONDS 1000000ULL
#define SECONDS 1000000000ULL

enum { FIN = 1, SYN = 2, RST = 4, PSH = 8, ACK = 16, ECE = 64, CWR = 128 };
enum { ECN_MASK = 3, ECN_CAPABLE = 2, ECN_CONGESTED = 3 };

struct tcp_header {
    __u16 source;
    __u16 destination;
    __u32 sequence;
    __u32 acknowledgement;
    /* The header's length in words, in the upper four bits. */
    __u8 offset;
    __u8 flags;
    __u16 window;
    __u16 checksum;
    __u16 urgent;
};

/* The positions of a lane's work list. */
struct work_ends {
    __u32 head;
    __u32 tail;
};

#define TCP_MAP(name, kind, entries, key_type, value_type)                                         \
    struct {                                                                                       \
        __uint(type, kind);                                                                        \
        __uint(max_entries, entries);                                                              \
        __type(key, key_type);                                                                     \
        __type(value, value_type);                                                                 \
    } name SEC(".maps")

TCP_MAP(common, BPF_MAP_TYPE_ARRAY, 1, __u32, struct tcp_common);
TCP_MAP(connections, BPF_MAP_TYPE_ARRAY, TCP_CONNECTIONS, __u32, struct tcp_connection);
/* Only the slow path adds and removes flows. */
TCP_MAP(flows, BPF_MAP_TYPE_HASH, TCP_CONNECTIONS, struct tcp_flow, __u32);
TCP_MAP(caches, BPF_MAP_TYPE_PERCPU_ARRAY, 1, __u32, struct tcp_cache);
TCP_MAP(work, BPF_MAP_TYPE_PERCPU_ARRAY, TCP_CONNECTIONS, __u32, __u32);
TCP_MAP(work_ends, BPF_MAP_TYPE_PERCPU_ARRAY, 1, __u32, struct work_ends);
/* The connection that a flow like this one last had. Flows that are alike share cache lines. */
TCP_MAP(hints, BPF_MAP_TYPE_PERCPU_ARRAY, TCP_CONNECTIONS, __u32, __u32);
WEFT_TIMERS(TCP_CONNECTIONS);

static __always_inline void *element(void *map, __u32 index)
{
    return bpf_map_lookup_elem(map, &index);
}

static __always_inline __u32 min(__u32 a, __u32 b)
{
    return a < b ? a : b;
}

static __always_inline __u32 max(__u32 a, __u32 b)
{
    return a > b ? a : b;
}

/* These four compare sequence numbers, which wrap. */
static __always_inline int before(__u32 a, __u32 b)
{
    return (__s32)(a - b) < 0;
}

static __always_inline int after(__u32 a, __u32 b)
{
    return before(b, a);
}

static __always_inline __u32 earlier(__u32 a, __u32 b)
{
    return before(a, b) ? a : b;
}

static __always_inline __u32 later(__u32 a, __u32 b)
{
    return before(a, b) ? b : a;
}

/* The next number that the peer is expected to send. */
static __always_inline __u32 rcv_nxt(const struct tcp_connection *tcp)
{
    return tcp->receiving.stored + (tcp->flags & TCP_GOT_FIN);
}

/* The number after the last byte that the application has written. Our FIN has this number. */
static __always_inline __u32 written(const struct tcp_connection *tcp)
{
    return weft_read_once(tcp->sending.tail);
}

static __always_inline int is_fin_acked(const struct tcp_connection *tcp)
{
    return tcp->snd_una == written(tcp) + 1;
}

static __always_inline __u64 round_trip(const struct tcp_connection *tcp)
{
    return (__u64)tcp->srtt * (MICROSECONDS / 8);
}

/* A short form of a time, which is never zero. */
static __always_inline __u32 short_time(__u64 time)
{
    return time >> 10 | 1;
}

/* Ends a connection. `todo` is TCP_DO_RESET, or nothing. */
static __always_inline void fail(struct tcp_connection *tcp, __u32 error, __u32 todo)
{
    tcp->todo = todo | TCP_DO_EVENT;
    tcp->error = error;
    weft_barrier();
    tcp->state = TCP_ENDING;
}
