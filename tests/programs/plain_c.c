/*
 * C that was never written for a verifier: a sorted linked list on a heap, pointers in variables,
 * and a large stack. It drops a packet whose length is among the last 20 that it passed.
 */
#include "xdp.h"
#include <weft_heap.h>

struct node {
    struct node *next;
    __u32 length, born;
};

static struct node *list;
static __u32 passed;
static const char *const names[] = {"even", "odd!"};

static __noinline __u32 count_distinct(const __u8 *byte, const __u8 *end)
{
    volatile __u64 seen[256];
    __u32 distinct = 0;

    for (int i = 0; i < 256; i++)
        seen[i] = 0;
    while (byte != end)
        distinct += !seen[*byte++]++;
    return distinct;
}

SEC("xdp") int remember(struct xdp_md *ctx)
{
    __u32 *data = DATA(ctx), length = END(ctx) - DATA(ctx);
    struct node **link = &list, *node;

    while ((node = *link)) {
        if (node->born + 20 < passed) {
            *link = node->next;
            weft_free(node);
        } else if (node->length >= length) {
            break;
        } else {
            link = &node->next;
        }
    }
    if ((node && node->length == length) || !(*link = weft_malloc(sizeof(*node))))
        return XDP_DROP;
    **link = (struct node){node, length, passed++};
    data[0] = count_distinct(DATA(ctx), END(ctx));
    __builtin_memcpy(data + 1, names[length % 2], 4);
    return XDP_PASS;
}
