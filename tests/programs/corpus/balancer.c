/* Picks a server by a hash of the source, and remembers the choice in one of two tables. */
#include "xdp.h"

const volatile __be32 servers[7] = {1, 2, 3, 4, 5, 6, 7};
const volatile __u32 server_count = 7;

MAP(udp_clients, HASH, __be32, __be32, 40);
MAP(tcp_clients, PERCPU_HASH, __be32, __be32, 40);

SEC("xdp") int balance(struct xdp_md *ctx)
{
    struct iphdr *ip = ipv4_of(ctx);

    if (!ip)
        return XDP_PASS;

    void *clients = ip->protocol == IPPROTO_UDP ? (void *)&udp_clients : (void *)&tcp_clients;
    __be32 source = ip->saddr, *known = bpf_map_lookup_elem(clients, &source);
    __be32 server = known ? *known : servers[(source * 2654435761u >> 16) % server_count];

    /* The results go into the packet, errors included. */
    if (known && server % 2)
        ip->id = bpf_map_delete_elem(clients, &source);
    else
        ip->id = bpf_map_update_elem(clients, &source, &server, ip->tot_len >> 8 & 3);
    ip->daddr = server;
    return XDP_TX;
}
