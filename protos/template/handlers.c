/* A client asks with a number, and asks again until the server's handler has answered. */
#include <weft.h>

/* RFC 3692 keeps this IP protocol number for experiments. */
#define PROTOCOL 253
#define PORT 1
#define SLOTS 64
#define RETRY_NS 5000000

enum { QUESTION, ANSWER };

struct packet {
    /* The host takes the first two words as ports. */
    __u16 source;
    __u16 destination;
    __u16 checksum;
    __u16 kind;
    __u64 id;
    __u64 value;
};

/* A queue entry, in either direction. `Entry` in src/lib.rs is the same. */
struct entry {
    struct weft_address server;
    /* Never zero. */
    __u64 id;
    __u64 value;
    /* The inbound queue that is to get the answer. */
    __u64 queue;
};

/* The questions that are still open. Each has the timer with its slot's number. */
struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(max_entries, SLOTS);
    __type(key, __u32);
    __type(value, struct entry);
} questions SEC(".maps");

WEFT_TIMERS(SLOTS);

static __always_inline __u64 answer_to(__u64 question)
{
    return question;
}

static __always_inline void send(struct weft_address from, struct weft_address to, __u16 kind,
                                 __u64 id, __u64 value)
{
    struct packet packet = {weft_htons(PORT), weft_htons(PORT), 0, kind, id, value};
    struct weft_send send = {
        .local = from,
        .remote = to,
        .protocol = PROTOCOL,
        .flags = WEFT_SEND_CHECKSUM,
        .checksum_at = offsetof(struct packet, checksum),
    };

    weft_send(&send, &packet, sizeof(packet));
}

static __always_inline int ask(const struct weft_ctx *ctx, __u32 slot)
{
    const struct entry *question = bpf_map_lookup_elem(&questions, &slot);

    if (question && question->id) {
        weft_timer_set(slot, ctx->now + RETRY_NS);
        send((struct weft_address){0}, question->server, QUESTION, question->id, question->value);
    }
    return WEFT_DONE;
}

WEFT_ON_QUEUE int on_question(const struct weft_ctx *ctx)
{
    const struct entry *entry = weft_header(ctx, struct entry);

    if (!entry)
        return WEFT_DROP;

    __u32 slot = entry->id % SLOTS;

    bpf_map_update_elem(&questions, &slot, entry, BPF_ANY);
    return ask(ctx, slot);
}

WEFT_ON_TIMER int on_timeout(const struct weft_ctx *ctx)
{
    return ask(ctx, ctx->source);
}

WEFT_ON_RX int on_packet(const struct weft_ctx *ctx)
{
    const struct packet *packet = weft_header(ctx, struct packet);

    if (!packet || !weft_checksum_ok(offsetof(struct packet, checksum)))
        return WEFT_DROP;
    if (packet->kind == QUESTION) {
        send(ctx->local, ctx->remote, ANSWER, packet->id, answer_to(packet->value));
        return WEFT_DONE;
    }

    __u32 slot = packet->id % SLOTS;
    struct entry *question = bpf_map_lookup_elem(&questions, &slot);

    if (!question || question->id == 0 || question->id != packet->id ||
        !weft_same_address(&question->server, &ctx->remote))
        return WEFT_DROP;

    struct entry answer = {.server = ctx->remote, .id = packet->id, .value = packet->value};

    /* If the guest's queue is full, the question stays open. */
    if (weft_push(question->queue, &answer, sizeof(answer), 0, 0) == 0)
        question->id = 0;
    return WEFT_DONE;
}
