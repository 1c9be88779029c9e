/* DPDK's inline functions that move packets and buffers, as functions that Rust can call. */
#include <rte_ethdev.h>
#include <rte_ip.h>
#include <rte_mbuf.h>

#define BURST 64

/* The flags of a frame. */
#define IPV4 1
#define FROM_KERNEL 32
#define VERIFIED 64
#define DELEGATED 128

/*
 * A Weft buffer is what follows a struct rte_mbuf: its private area, which serves as more
 * headroom, and then its data room. A jumbo one leaves out the first byte. This is Rust's `Frame`.
 */
struct weft_frame {
    uint8_t *buffer;
    uint16_t start;
    uint16_t length;
    uint8_t transport_at;
    uint8_t protocol;
    uint8_t flags;
    uint8_t checksum_at;
};

struct weft_train {
    uint8_t cars;
    uint8_t headers;
    uint16_t segment;
};

struct weft_queue {
    struct rte_mempool *pool;
    uint16_t port;
    uint16_t index;
    uint8_t is_jumbo;
    /* The flags of every frame that arrives. */
    uint8_t flags;
    uint8_t verifies;
};

static inline struct rte_mbuf *mbuf_of(uint8_t *buffer)
{
    return (struct rte_mbuf *)((uintptr_t)buffer & ~(uintptr_t)1) - 1;
}

/* Takes all `count` buffers or none, and returns how many. */
unsigned weft_dpdk_take(struct rte_mempool *pool, uint8_t **buffers, unsigned count, bool is_jumbo)
{
    if (rte_mempool_get_bulk(pool, (void **)buffers, count) != 0)
        return 0;
    for (unsigned i = 0; i < count; i++)
        buffers[i] += sizeof(struct rte_mbuf) + is_jumbo;
    return count;
}

/* Overwrites the list. */
void weft_dpdk_give(struct rte_mempool *pool, uint8_t **buffers, unsigned count)
{
    for (unsigned i = 0; i < count; i++)
        buffers[i] = (uint8_t *)mbuf_of(buffers[i]);
    rte_mempool_put_bulk(pool, (void **)buffers, count);
}

static inline uint8_t checksum_flags(const struct rte_mbuf *mbuf)
{
    uint64_t state = mbuf->ol_flags & RTE_MBUF_F_RX_L4_CKSUM_MASK;
    uint32_t kind = mbuf->packet_type & (RTE_PTYPE_L4_MASK | RTE_PTYPE_TUNNEL_MASK);

    if (state == RTE_MBUF_F_RX_L4_CKSUM_NONE)
        return FROM_KERNEL;
    /* Some devices call any checksum good that they did not look at. */
    if (state == RTE_MBUF_F_RX_L4_CKSUM_GOOD &&
        (kind == RTE_PTYPE_L4_TCP || kind == RTE_PTYPE_L4_UDP))
        return VERIFIED;
    return 0;
}

/* True if the mbuf has one user and one segment, which are counted side by side. */
static inline bool is_sole_piece(const struct rte_mbuf *mbuf)
{
    uint32_t counts;

    RTE_BUILD_BUG_ON(offsetof(struct rte_mbuf, nb_segs) != offsetof(struct rte_mbuf, refcnt) + 2);
    memcpy(&counts, (const char *)mbuf + offsetof(struct rte_mbuf, refcnt), sizeof(counts));
    return counts == 0x10001;
}

static __rte_always_inline unsigned describe(struct weft_queue queue, struct rte_mbuf **mbufs,
                                             unsigned count, struct weft_frame *frames,
                                             bool verifies)
{
    struct weft_frame *next = frames;
    uint64_t skipped = rte_pktmbuf_priv_size(queue.pool) - queue.is_jumbo;
    uint64_t room = rte_pktmbuf_data_room_size(queue.pool);

    for (unsigned i = 0; i < count; i++) {
        struct rte_mbuf *mbuf = mbufs[i];
        uint64_t offset = mbuf->data_off, length = mbuf->data_len, start = skipped + offset;
        uint64_t flags = queue.flags | (verifies ? checksum_flags(mbuf) : 0);

        if (unlikely(!is_sole_piece(mbuf) || mbuf->pool != queue.pool || !RTE_MBUF_DIRECT(mbuf) ||
                     offset + length > room)) {
            rte_pktmbuf_free(mbuf);
            continue;
        }
        /* One store, which the load of the whole frame can then be forwarded from. */
        uint64_t rest = start | length << 16 | flags << 48;

        next->buffer = (uint8_t *)(mbuf + 1) + queue.is_jumbo;
        rte_prefetch0(next->buffer + start);
        memcpy(&next->start, &rest, sizeof(rest));
        next++;
    }
    return next - frames;
}

/* Fills up to BURST frames. Those that are not one piece of the pool are counted in `unusable`. */
unsigned weft_dpdk_receive(const struct weft_queue *queue, struct weft_frame *frames,
                           unsigned *unusable)
{
    struct rte_mbuf *mbufs[BURST];
    unsigned count = rte_eth_rx_burst(queue->port, queue->index, mbufs, BURST);
    unsigned kept = queue->verifies ? describe(*queue, mbufs, count, frames, true)
                                    : describe(*queue, mbufs, count, frames, false);

    *unusable = count - kept;
    return kept;
}

/* The mbuf of a frame, less its first `skipped` bytes. */
static __rte_always_inline struct rte_mbuf *wrap(const struct weft_frame *frame, unsigned skipped)
{
    struct rte_mbuf *mbuf = mbuf_of(frame->buffer);
    uint8_t *data = frame->buffer + frame->start + skipped, *room = mbuf->buf_addr;
    uint16_t length = frame->length - skipped;

    if (unlikely(data < room))
        data = memmove(room, data, length);
    mbuf->data_off = data - room;
    mbuf->ol_flags = 0;
    mbuf->pkt_len = mbuf->data_len = length;
    return mbuf;
}

/* Takes over up to BURST frames, and returns how many of them the device accepted. */
unsigned weft_dpdk_transmit(const struct weft_queue *queue, const struct weft_frame *frames,
                            unsigned count)
{
    struct rte_mbuf *mbufs[BURST];
    unsigned sent;

    if (count == 0 || count > BURST)
        return 0;
    for (unsigned i = 0; i < count; i++)
        mbufs[i] = wrap(&frames[i], 0);
    sent = rte_eth_tx_burst(queue->port, queue->index, mbufs, count);
    if (unlikely(sent < count))
        rte_pktmbuf_free_bulk(mbufs + sent, count - sent);
    return sent;
}

static void delegate_checksum(struct rte_mbuf *mbuf, const struct weft_frame *frame)
{
    const struct rte_ether_hdr *ethernet = rte_pktmbuf_mtod(mbuf, void *);
    bool is_tagged = ethernet->ether_type == RTE_BE16(RTE_ETHER_TYPE_VLAN);

    mbuf->tx_offload = 0;
    mbuf->l2_len = sizeof(*ethernet) + (is_tagged ? sizeof(struct rte_vlan_hdr) : 0);
    mbuf->l3_len = frame->transport_at - mbuf->l2_len;
    mbuf->ol_flags = frame->flags & IPV4 ? RTE_MBUF_F_TX_IPV4 : RTE_MBUF_F_TX_IPV6;
    mbuf->ol_flags |=
        frame->protocol == IPPROTO_TCP ? RTE_MBUF_F_TX_TCP_CKSUM : RTE_MBUF_F_TX_UDP_CKSUM;
}

/* Chains the payloads of a train's other frames behind its first. */
static void couple(struct rte_mbuf *head, const struct weft_frame *frames, struct weft_train train)
{
    void *ip = rte_pktmbuf_mtod_offset(head, void *, head->l2_len);
    struct rte_tcp_hdr *tcp = rte_pktmbuf_mtod_offset(head, void *, frames->transport_at);
    struct rte_mbuf *last = head;

    for (unsigned car = 1; car < train.cars; car++) {
        last = last->next = wrap(&frames[car], train.headers);
        head->pkt_len += last->data_len;
    }
    head->nb_segs = train.cars;
    head->l4_len = train.headers - frames->transport_at;
    head->tso_segsz = train.segment;
    head->ol_flags |= RTE_MBUF_F_TX_TCP_SEG;
    if (frames->flags & IPV4) {
        head->ol_flags |= RTE_MBUF_F_TX_IP_CKSUM;
        ((struct rte_ipv4_hdr *)ip)->hdr_checksum = 0;
        tcp->cksum = rte_ipv4_phdr_cksum(ip, head->ol_flags);
    } else {
        tcp->cksum = rte_ipv6_phdr_cksum(ip, head->ol_flags);
    }
}

/* Like weft_dpdk_transmit(), for a device with offloads. `count` is of trains. */
unsigned weft_dpdk_transmit_trains(const struct weft_queue *queue, const struct weft_frame *frames,
                                   const struct weft_train *trains, unsigned count)
{
    struct rte_mbuf *mbufs[BURST];
    unsigned ready = 0, cars = 0;

    for (unsigned i = 0; i < count && i < BURST; frames += trains[i++].cars) {
        struct rte_mbuf *mbuf = wrap(frames, 0);

        if (frames->flags & DELEGATED) {
            delegate_checksum(mbuf, frames);
            if (trains[i].cars > 1)
                couple(mbuf, frames, trains[i]);
            if (rte_eth_tx_prepare(queue->port, queue->index, &mbuf, 1) != 1) {
                rte_pktmbuf_free(mbuf);
                continue;
            }
        }
        cars += mbuf->nb_segs;
        mbufs[ready++] = mbuf;
    }
    if (ready == 0)
        return 0;
    for (unsigned i = rte_eth_tx_burst(queue->port, queue->index, mbufs, ready); i < ready; i++) {
        cars -= mbufs[i]->nb_segs;
        rte_pktmbuf_free(mbufs[i]);
    }
    return cars;
}
