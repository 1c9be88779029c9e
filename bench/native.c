/*
 * UDP's handlers as ordinary C, for `jit_vs_native`: host pointers, no checks, and the runtime's
 * own helpers and burst loop. The benchmark defines the offsets and the map's shape.
 */
#define SEC(name)
#define WEFT_HELPER(...)
#include <weft.h>

/* Every helper of the runtime takes the run, and five words. */
#define RUNTIME(name)                                                                              \
    long runtime_##name(void *, void *, void *, void *, void *, void *) __asm__(#name)
RUNTIME(bpf_map_lookup_elem);
RUNTIME(weft_checksum_ok);
RUNTIME(weft_push);
RUNTIME(weft_send);

struct native_ctx {
    struct weft_ctx ctx;
    char *run;
};

#define RUN (((const struct native_ctx *)ctx)->run)
#define WORD(value) ((void *)(__u64)(value))
#define CALL(name, a, b, c, d, e)                                                                  \
    ({                                                                                             \
        long result;                                                                               \
        [[clang::always_inline]] result =                                                          \
            runtime_##name(RUN, WORD(a), WORD(b), WORD(c), WORD(d), WORD(e));                      \
        result;                                                                                    \
    })

static const __u32 only_map[5] = {MAP_SHAPE, 0};

static __always_inline void *look_up(const struct weft_ctx *ctx, const void *key)
{
    long found = CALL(bpf_map_lookup_elem, only_map, key, 0, 0, 0);
    char *slot = *(char **)(RUN + RUN_SLOT);

    return found ? *(char **)(slot + SLOT_MAPS) + (__u32)found : NULL;
}

#define bpf_map_lookup_elem(map, key) look_up(ctx, key)
#define weft_checksum_ok(offset) CALL(weft_checksum_ok, offset, 0, 0, 0, 0)
#define weft_send(send, header, length) CALL(weft_send, send, header, length, 0, 0)
#define weft_push(queue, header, size, offset, length)                                             \
    CALL(weft_push, queue, header, size, offset, length)

#include "udp.c"

#define HANDLER(event, body)                                                                       \
    __attribute__((always_inline)) __u64 weft_on_##event(char *run)                                \
    {                                                                                              \
        struct native_ctx native = {*(struct weft_ctx *)(run + RUN_CONTEXT), run};                 \
        const struct weft_ctx *ctx __attribute__((unused)) = &native.ctx;                          \
                                                                                                   \
        native.ctx.data = *(__u64 *)(run + RUN_DATA);                                              \
        native.ctx.data_end = native.ctx.data + *(__u64 *)(run + RUN_DATA_LENGTH);                 \
        [[clang::always_inline]] return body;                                                      \
    }

HANDLER(rx, udp_receive(ctx))
HANDLER(queue, udp_send(ctx))
HANDLER(error, udp_error(ctx))
HANDLER(timer, weft_length(ctx))
HANDLER(flush, weft_length(ctx))
HANDLER(packet, weft_length(ctx))
