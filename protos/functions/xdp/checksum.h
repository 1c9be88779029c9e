/* Internet checksums, updated by differences (RFC 1624). Sums are kept unfolded, in 64 bits. */
#pragma once

#include "base.h"

/* The sum must be below 2^44. */
INLINE __u16 fold(__u64 sum)
{
    sum = (sum & 0xffff) + (sum >> 16);
    sum = (sum & 0xffff) + (sum >> 16);
    return sum + (sum >> 16);
}

INLINE __u64 sum_of_word(__u64 word)
{
    return (word >> 32) + (__u32)word;
}

INLINE __u64 sum_of_address(const struct weft_address *address)
{
    return sum_of_word(address->words[0]) + sum_of_word(address->words[1]);
}

/* What a sum gains when 16 or 32 bits of its data change. */
INLINE __u64 difference(__u32 old, __u32 new)
{
    return (__u64)~old + new;
}

/* Corrects a checksum for such a gain. Returns what that in turn adds to a sum around it. */
INLINE __u64 correct(__sum16 *check, __u64 gain)
{
    __u16 old = *check, new = ~fold((__u16)~old + gain);

    *check = new;
    return difference(old, new);
}

/* To UDP, a checksum of zero means that there is none. */
INLINE __u64 correct_udp(__sum16 *check, __u64 gain)
{
    if (!*check)
        return 0;
    gain = correct(check, gain);
    if (rarely(!*check))
        *check = 0xffff;
    return gain;
}
