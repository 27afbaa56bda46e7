/* bare_ofi CPU CPU PROVIDER: the tagged jobs of driver.h straight on libfabric, as a floor for the
 * ofi module. PROVIDER is tcp, over loopback, or shm.
 *
 * It asks for the least that a provider can do: no locks, no order beyond sends, no wait object.
 * Messages go from and to the program's own buffers, and short ones are injected.
 */
#include "driver.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>
#include <sys/socket.h>

static struct fid_ep *endpoint;
static struct fid_cq *queue;
static fi_addr_t peer;
static size_t inject_size, sends, receives;

#define MUST(call)                                                                                 \
    do {                                                                                           \
        ssize_t result = call;                                                                     \
        if (result < 0)                                                                            \
            errx(1, "%s: %s", #call, fi_strerror(-result));                                        \
    } while (0)

/* The context of an operation is its counter. */
static inline void poll_once(void)
{
    struct fi_cq_entry ended[16];
    ssize_t count = fi_cq_read(queue, ended, 16);
    if (count != -FI_EAGAIN)
        MUST(count);
    for (ssize_t index = 0; index < count; index++)
        --*(size_t *)ended[index].op_context;
}

static inline void post_send(const void *data, size_t size)
{
    ssize_t posted;
    while ((posted = size <= inject_size
                         ? fi_tinject(endpoint, data, size, peer, 0)
                         : fi_tsend(endpoint, data, size, NULL, peer, 0, &sends)) == -FI_EAGAIN)
        poll_once();
    MUST(posted);
    sends += size > inject_size;
}

static inline void post_receive(void *data, size_t size)
{
    MUST(fi_trecv(endpoint, data, size, NULL, FI_ADDR_UNSPEC, 0, 0, &receives));
    receives++;
}

static inline void wait_sends(void)
{
    while (sends > 0)
        poll_once();
}

static inline void wait_receives(void)
{
    while (receives > 0)
        poll_once();
}

static double own_test(const struct job *job)
{
    errx(1, "no test %s on libfabric", test_names[job->test]);
}

int main(int count, char **arguments)
{
    if (count != 4)
        errx(2, "usage: bare_ofi CPU CPU PROVIDER");
    int orders[2], names[2];
    if (pipe(orders) || socketpair(AF_UNIX, SOCK_SEQPACKET, 0, names))
        err(1, "cannot join the two processes");
    multiply(2);
    close(orders[rank]);
    pin(arguments[1 + rank]);

    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = FI_TAGGED;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->fabric_attr->prov_name = arguments[3];
    const char *node = strcmp(arguments[3], "shm") ? "127.0.0.1" : NULL;
    MUST(fi_getinfo(FI_VERSION(1, 17), node, NULL, node ? FI_SOURCE : 0, hints, &info));
    inject_size = info->tx_attr->inject_size;

    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *peers;
    MUST(fi_fabric(info->fabric_attr, &fabric, NULL));
    MUST(fi_domain(fabric, info, &domain, NULL));
    MUST(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &peers, NULL));
    MUST(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &queue, NULL));
    MUST(fi_endpoint(domain, info, &endpoint, NULL));
    MUST(fi_ep_bind(endpoint, &peers->fid, 0));
    MUST(fi_ep_bind(endpoint, &queue->fid, FI_SEND | FI_RECV));
    MUST(fi_enable(endpoint));

    char name[256] = {0};
    size_t length = sizeof name;
    MUST(fi_getname(&endpoint->fid, name, &length));
    if (write(names[rank], name, sizeof name) < 0 || read(names[rank], name, sizeof name) < 1)
        err(1, "cannot exchange addresses");
    MUST(fi_av_insert(peers, name, 1, &peer, 0, NULL));

    serve(orders[1 - rank], "-", 0);
    wait(NULL);
    /* The shm provider's files outlive the process otherwise. */
    MUST(fi_close(&endpoint->fid));
    return 0;
}
