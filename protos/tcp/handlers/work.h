/*
 * The lane's list of connections that may have something to send or to report.
 *
 * A handler lists a connection before it changes it, and the flush handler strikes it off only
 * after acting on its state. So wherever a run stops, the next flush puts things right.
 */
#pragma once

#include "base.h"

/* The timer of the unused slot restarts the flush, if the backend has died with work listed. */
#define WATCHDOG 0
#define WATCHDOG_DELAY (50 * MILLISECONDS)

static __always_inline __u32 *work_place(__u32 ticket)
{
    return element(&work, ticket % TCP_CONNECTIONS);
}

static __always_inline void append_work(struct work_ends *ends, struct tcp_connection *tcp,
                                        __u32 index)
{
    __u32 ticket = ends->tail;
    __u32 *place = work_place(ticket);

    if (!place)
        return;
    *place = index;
    tcp->ticket = ticket;
    weft_barrier();
    ends->tail = ticket + 1;
}

static __always_inline void schedule(const struct weft_ctx *ctx, struct tcp_connection *tcp,
                                     __u32 index)
{
    struct work_ends *ends = element(&work_ends, 0);

    if (!ends)
        return;

    __u32 ticket = tcp->ticket, head = ends->head, listed = ends->tail - head;

    weft_defer();
    if (ticket - head < listed) {
        const __u32 *place = work_place(ticket);

        if (place && *place == index)
            return;
    }
    if (listed == 0)
        weft_timer_set(WATCHDOG, ctx->now + WATCHDOG_DELAY);
    append_work(ends, tcp, index);
    weft_barrier();
}

/* Pushes an event. If the queue is full, its reader is told to look over all that it has. */
static __always_inline void notify(struct tcp_common *all, __u32 queue, struct tcp_event event)
{
    if (queue >= TCP_NO_QUEUE || weft_push(queue, &event, sizeof(event), 0, 0) != -WEFT_ENOBUFS)
        return;

    __u64 place = queue;

    weft_opaque(place);
    weft_write_once(all->overflowed[place % 64], 1);
    __sync_lock_test_and_set(&all->fence, 0);
    /* The reader may have emptied the queue, and gone to sleep, before it could see the mark. */
    weft_push(queue, &event, sizeof(event), 0, 0);
}
