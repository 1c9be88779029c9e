/* Makes DPDK's pool, and starts and steers its ports, through structs that only C can lay out. */
#include <rte_errno.h>
#include <rte_ethdev.h>
#include <rte_flow.h>
#include <rte_mbuf_pool_ops.h>

#define CACHE 256
#define DESCRIPTORS 1024
#define RX_CHECKSUMS (RTE_ETH_RX_OFFLOAD_TCP_CKSUM | RTE_ETH_RX_OFFLOAD_UDP_CKSUM)
#define TX_CHECKSUMS (RTE_ETH_TX_OFFLOAD_TCP_CKSUM | RTE_ETH_TX_OFFLOAD_UDP_CKSUM)
#define SEGMENTATION (RTE_ETH_TX_OFFLOAD_TCP_TSO | RTE_ETH_TX_OFFLOAD_MULTI_SEGS)
#define HASHED                                                                                     \
    (RTE_ETH_RSS_IP | RTE_ETH_RSS_NONFRAG_IPV4_TCP | RTE_ETH_RSS_NONFRAG_IPV4_UDP |                \
     RTE_ETH_RSS_NONFRAG_IPV6_TCP | RTE_ETH_RSS_NONFRAG_IPV6_UDP)

/* What is wanted of a port, and then what it has. */
struct weft_abilities {
    uint16_t queues;
    /* The most frames in a train. */
    uint16_t cars;
    uint8_t verifies;
    uint8_t finishes;
    uint8_t hashes;
};

struct weft_span {
    uintptr_t start;
    uintptr_t end;
};

int weft_dpdk_errno(void)
{
    return rte_errno;
}

/* Without hugepages, buffers that no device reaches directly are packed, and not one to a page. */
struct rte_mempool *weft_dpdk_pool(unsigned count, uint16_t headroom, uint16_t size, bool is_packed)
{
    uint16_t extra = headroom > RTE_PKTMBUF_HEADROOM ? headroom - RTE_PKTMBUF_HEADROOM : 0;
    struct rte_pktmbuf_pool_private layout = {size - extra, extra, 0};
    unsigned flags = is_packed && !rte_eal_has_hugepages() ? RTE_MEMPOOL_F_NO_IOVA_CONTIG : 0;
    struct rte_mempool *pool = rte_mempool_create_empty(
        "weft", count, sizeof(struct rte_mbuf) + size, CACHE, sizeof(layout), SOCKET_ID_ANY, flags);
    const char *usual = rte_mbuf_best_mempool_ops();
    int error;

    if (!pool)
        return NULL;
    /* A stack hands out the buffers that were used last, where a ring goes through them all. */
    error = strcmp(usual, "ring_mp_mc") ? -EINVAL : rte_mempool_set_ops_byname(pool, "stack", NULL);
    if (error)
        error = rte_mempool_set_ops_byname(pool, usual, NULL);
    if (!error) {
        rte_pktmbuf_pool_init(pool, &layout);
        error = rte_mempool_populate_default(pool);
    }
    if (error < 0) {
        rte_errno = -error;
        return NULL;
    }
    rte_mempool_obj_iter(pool, rte_pktmbuf_init, NULL);
    return pool;
}

/* The addresses that the pool's memory lies between. */
struct weft_span weft_dpdk_span(struct rte_mempool *pool)
{
    struct weft_span span = {UINTPTR_MAX, 0};
    struct rte_mempool_memhdr *chunk;

    STAILQ_FOREACH(chunk, &pool->mem_list, next)
    {
        span.start = RTE_MIN(span.start, (uintptr_t)chunk->addr);
        span.end = RTE_MAX(span.end, (uintptr_t)chunk->addr + chunk->len);
    }
    return span;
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

static bool has_all(uint64_t offered, uint64_t wanted)
{
    return (offered & wanted) == wanted;
}

/* Leaves in `it` what the device has, and turns that on in `conf`. */
static void negotiate(const struct rte_eth_dev_info *info, struct weft_abilities *it,
                      struct rte_eth_conf *conf)
{
    uint64_t sending = info->tx_offload_capa;

    it->queues = RTE_MIN(it->queues, RTE_MIN(info->max_rx_queues, info->max_tx_queues));
    it->hashes = it->queues > 1 && info->flow_type_rss_offloads & HASHED;
    it->verifies &= has_all(info->rx_offload_capa, RX_CHECKSUMS);
    it->finishes &= has_all(sending, TX_CHECKSUMS);
    it->cars = RTE_MIN(it->cars, info->tx_desc_lim.nb_seg_max ?: UINT16_MAX);
    if (!it->finishes || !has_all(sending, SEGMENTATION))
        it->cars = 1;

    if (it->hashes) {
        conf->rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
        conf->rx_adv_conf.rss_conf.rss_hf = info->flow_type_rss_offloads & HASHED;
    }
    if (it->verifies)
        conf->rxmode.offloads |= RX_CHECKSUMS;
    if (it->finishes)
        conf->txmode.offloads |= TX_CHECKSUMS;
    if (it->cars > 1)
        conf->txmode.offloads |= SEGMENTATION | (sending & RTE_ETH_TX_OFFLOAD_IPV4_CKSUM);
}

/* Returns zero or a negative error, which is -EMSGSIZE if the MTU is too large. */
int weft_dpdk_start(uint16_t port, struct rte_mempool *pool, uint16_t mtu,
                    struct weft_abilities *it)
{
    struct rte_eth_conf conf = {.rxmode.mtu = mtu};
    uint16_t rx_slots = DESCRIPTORS, tx_slots = DESCRIPTORS;
    struct rte_eth_dev_info info;
    int error = rte_eth_dev_info_get(port, &info);

    if (error)
        return error;
    if (mtu > info.max_mtu || (uint32_t)mtu + RTE_ETHER_HDR_LEN > info.max_rx_pktlen)
        return -EMSGSIZE;
    negotiate(&info, it, &conf);
    error = rte_eth_dev_configure(port, it->queues, it->queues, &conf);
    if (!error)
        error = rte_eth_dev_adjust_nb_rx_tx_desc(port, &rx_slots, &tx_slots);
    for (uint16_t queue = 0; queue < it->queues && !error; queue++) {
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
    return error == -ENOTSUP ? 0 : error;
}

/*
 * Sends packets for `address`, which has `size` bytes, to these queues. VLAN 0 is none. Returns
 * NULL if the device will not.
 */
struct rte_flow *weft_dpdk_steer(uint16_t port, uint16_t vlan, const uint8_t *address,
                                 unsigned size, const uint16_t *queues, unsigned count)
{
    struct rte_flow_item_vlan tag = {.tci = rte_cpu_to_be_16(vlan)};
    struct rte_flow_item_vlan tag_mask = {.tci = RTE_BE16(0xfff)};
    struct rte_flow_item_ipv4 v4 = {0}, v4_mask = {.hdr.dst_addr = UINT32_MAX};
    struct rte_flow_item_ipv6 v6 = {0}, v6_mask = {0};
    struct rte_flow_item pattern[4] = {{.type = RTE_FLOW_ITEM_TYPE_ETH}}, *item = pattern + 1;
    struct rte_flow_action_queue one = {.index = queues[0]};
    struct rte_flow_action_rss several = {.types = HASHED, .queue_num = count, .queue = queues};
    struct rte_flow_action actions[2] = {{RTE_FLOW_ACTION_TYPE_QUEUE, &one}};
    struct rte_flow_attr attributes = {.ingress = 1};
    struct rte_flow_error error;

    if (vlan)
        *item++ = (struct rte_flow_item){RTE_FLOW_ITEM_TYPE_VLAN, &tag, NULL, &tag_mask};
    if (size == sizeof(v4.hdr.dst_addr)) {
        memcpy(&v4.hdr.dst_addr, address, sizeof(v4.hdr.dst_addr));
        *item = (struct rte_flow_item){RTE_FLOW_ITEM_TYPE_IPV4, &v4, NULL, &v4_mask};
    } else {
        memcpy(&v6.hdr.dst_addr, address, sizeof(v6.hdr.dst_addr));
        memset(&v6_mask.hdr.dst_addr, 0xff, sizeof(v6.hdr.dst_addr));
        *item = (struct rte_flow_item){RTE_FLOW_ITEM_TYPE_IPV6, &v6, NULL, &v6_mask};
    }
    if (count > 1)
        actions[0] = (struct rte_flow_action){RTE_FLOW_ACTION_TYPE_RSS, &several};
    return rte_flow_create(port, &attributes, pattern, actions, &error);
}
