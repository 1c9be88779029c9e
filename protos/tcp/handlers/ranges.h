/* Small sets of ranges of sequence numbers: what has been SACKed, and what has come early. */
#pragma once

#include "base.h"

struct span {
    __u32 start;
    __u32 end;
};

/* One word holds a range, so that it is never half written. */
static __always_inline __u64 *span_word(struct tcp_ranges *ranges, __u64 place)
{
    weft_opaque(place);
    return &ranges->spans[place % TCP_MAX_RANGES];
}

static __always_inline struct span span_at(struct tcp_ranges *ranges, __u64 place)
{
    __u64 word = *span_word(ranges, place);

    return (struct span){.start = word, .end = word >> 32};
}

#define for_each_range(place, ranges)                                                              \
    _Pragma("nounroll") for (__u64 place = 0;                                                      \
                             place < TCP_MAX_RANGES && place < weft_read_once((ranges)->count);    \
                             place++)

/* Takes out the ranges that touch `span`, and returns their union. Any up to `floor` go too. */
static __always_inline struct span absorb(struct tcp_ranges *ranges, struct span span, __u32 floor)
{
    __u64 kept = 0;

    for_each_range (place, ranges) {
        struct span old = span_at(ranges, place);

        if (!after(old.end, floor))
            continue;
        if (after(old.start, span.end) || before(old.end, span.start)) {
            *span_word(ranges, kept++) = (__u64)old.end << 32 | old.start;
        } else {
            span.start = earlier(span.start, old.start);
            span.end = later(span.end, old.end);
        }
    }
    weft_barrier();
    ranges->count = kept;
    return span;
}

/* Adds a range that touches none of the others, unless there are `most` already. */
static __always_inline void append_range(struct tcp_ranges *ranges, struct span span, __u32 most)
{
    __u64 count = ranges->count;

    if (count >= most)
        return;
    *span_word(ranges, count) = (__u64)span.end << 32 | span.start;
    weft_barrier();
    ranges->count = count + 1;
}
