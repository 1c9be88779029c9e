/* DPDK's macros and inline functions, as functions that Rust can call. */
#include <rte_errno.h>
#include <rte_ethdev.h>
#include <rte_mbuf.h>

#define BURST 64
#define DESCRIPTORS 1024

/*
 * A Weft buffer is what follows a struct rte_mbuf: its private area, which serves as more
 * headroom, and then its data room.
 */
struct weft_frame {
    uint8_t *buffer;
    uint16_t start;
    uint16_t length;
};

static struct rte_mbuf *mbuf_of(uint8_t *buffer)
{
    return (struct rte_mbuf *)buffer - 1;
}

int weft_dpdk_errno(void)
{
    return rte_errno;
}

struct rte_mempool *weft_dpdk_pool(unsigned count, uint16_t headroom, uint16_t size)
{
    uint16_t extra = headroom > RTE_PKTMBUF_HEADROOM ? headroom - RTE_PKTMBUF_HEADROOM : 0;

    return rte_pktmbuf_pool_create("weft", count, 256, extra, size - extra, SOCKET_ID_ANY);
}

/* Takes all `count` buffers or none, and returns how many. */
unsigned weft_dpdk_take(struct rte_mempool *pool, uint8_t **buffers, unsigned count)
{
    if (rte_mempool_get_bulk(pool, (void **)buffers, count) != 0)
        return 0;
    for (unsigned i = 0; i < count; i++)
        buffers[i] += sizeof(struct rte_mbuf);
    return count;
}

void weft_dpdk_give(uint8_t *buffer)
{
    rte_mbuf_raw_free(mbuf_of(buffer));
}

/* Returns the id of the port that a device string made, or a negative error. */
int weft_dpdk_find(const char *name)
{
    struct rte_dev_iterator iterator;
    uint16_t port;

    if (rte_eth_dev_get_port_by_name(name, &port) == 0)
        return port;
    RTE_ETH_FOREACH_MATCHING_DEV (port, name, &iterator) {
        rte_eth_iterator_cleanup(&iterator);
        return port;
    }
    return -ENODEV;
}

/* Starts a port with at most `queues` queue pairs. Returns how many, or a negative error. */
int weft_dpdk_start(uint16_t port, struct rte_mempool *pool, uint16_t queues, uint16_t mtu)
{
    struct rte_eth_conf conf = {.rxmode.mtu = mtu};
    uint16_t rx_slots = DESCRIPTORS, tx_slots = DESCRIPTORS;
    struct rte_eth_dev_info info;
    int error = rte_eth_dev_info_get(port, &info);

    if (error)
        return error;
    queues = RTE_MIN(queues, RTE_MIN(info.max_rx_queues, info.max_tx_queues));
    conf.rx_adv_conf.rss_conf.rss_hf =
        info.flow_type_rss_offloads & (RTE_ETH_RSS_IP | RTE_ETH_RSS_UDP | RTE_ETH_RSS_TCP);
    if (queues > 1 && conf.rx_adv_conf.rss_conf.rss_hf)
        conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
    error = rte_eth_dev_configure(port, queues, queues, &conf);
    if (!error)
        error = rte_eth_dev_adjust_nb_rx_tx_desc(port, &rx_slots, &tx_slots);
    for (uint16_t queue = 0; queue < queues && !error; queue++) {
        error = rte_eth_rx_queue_setup(port, queue, rx_slots, SOCKET_ID_ANY, NULL, pool);
        if (!error)
            error = rte_eth_tx_queue_setup(port, queue, tx_slots, SOCKET_ID_ANY, NULL);
    }
    if (!error)
        error = rte_eth_dev_start(port);
    if (error)
        return error;
    /* Each tenant has a MAC address of its own. A device without a filter has no such mode. */
    error = rte_eth_promiscuous_enable(port);
    return error && error != -ENOTSUP ? error : queues;
}

/* Fills up to BURST frames. Those that are not one piece of the pool are counted in `unusable`. */
unsigned weft_dpdk_receive(uint16_t port, uint16_t queue, struct rte_mempool *pool,
                           struct weft_frame *frames, uint64_t *unusable)
{
    struct rte_mbuf *mbufs[BURST];
    unsigned count = rte_eth_rx_burst(port, queue, mbufs, BURST), kept = 0;

    for (unsigned i = 0; i < count; i++) {
        struct rte_mbuf *mbuf = mbufs[i];

        if (mbuf->nb_segs != 1 || mbuf->pool != pool || !RTE_MBUF_DIRECT(mbuf) ||
            rte_mbuf_refcnt_read(mbuf) != 1) {
            rte_pktmbuf_free(mbuf);
            ++*unusable;
            continue;
        }
        rte_prefetch0(rte_pktmbuf_mtod(mbuf, void *));
        frames[kept++] = (struct weft_frame){
            (uint8_t *)(mbuf + 1),
            mbuf->priv_size + mbuf->data_off,
            mbuf->data_len,
        };
    }
    return kept;
}

/* Takes over up to BURST frames, and returns how many of them the device accepted. */
unsigned weft_dpdk_transmit(uint16_t port, uint16_t queue, const struct weft_frame *frames,
                            unsigned count)
{
    struct rte_mbuf *mbufs[BURST];
    unsigned sent;

    count = RTE_MIN(count, (unsigned)BURST);
    if (count == 0)
        return 0;
    for (unsigned i = 0; i < count; i++) {
        struct rte_mbuf *mbuf = mbufs[i] = mbuf_of(frames[i].buffer);

        rte_pktmbuf_reset(mbuf);
        mbuf->pkt_len = mbuf->data_len = frames[i].length;
        if (frames[i].start >= mbuf->priv_size)
            mbuf->data_off = frames[i].start - mbuf->priv_size;
        else
            memmove(rte_pktmbuf_mtod(mbuf, void *), frames[i].buffer + frames[i].start,
                    frames[i].length);
    }
    sent = rte_eth_tx_burst(port, queue, mbufs, count);
    rte_pktmbuf_free_bulk(mbufs + sent, count - sent);
    return sent;
}
