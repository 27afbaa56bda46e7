/* Opening and closing endpoints, with their tables of peers and their completion queues. */
#include "double.h"

#include <signal.h>
#include <sys/epoll.h>
#include <sys/random.h>

static int close_table(struct fid *fid)
{
    struct table *table = (struct table *)fid;
    ENTER(table->domain);
    RULE(!table->endpoint, "a table is closed before its endpoint");
    table->domain->children--;
    free(table->entries);
    free(table);
    return 0;
}

static int insert(struct fid_av *fid, const void *name, size_t count, fi_addr_t *address,
                  uint64_t flags, void *)
{
    struct table *table = (struct table *)fid;
    ENTER(table->domain);
    RULE(count == 1 && !flags, "fi_av_insert");
    size_t place = table->count;
    for (size_t index = 0; index < table->count; index++)
        if (!table->entries[index].is_used)
            place = index;
        else
            RULE(memcmp(&table->entries[index].name, name, sizeof(struct name)), "a peer is added twice");
    if (place == table->count)
        table->entries = reallocarray(table->entries, ++table->count, sizeof *table->entries);
    table->entries[place] = (struct entry){.is_used = true};
    memcpy(&table->entries[place].name, name, sizeof(struct name));
    *address = place;
    return 1;
}

static int remove_peer(struct fid_av *fid, fi_addr_t *address, size_t, uint64_t)
{
    struct table *table = (struct table *)fid;
    ENTER(table->domain);
    RULE(*address < table->count && table->entries[*address].is_used, "no such peer to remove");
    RULE(!table->entries[*address].operations, "a peer is removed with operations in flight");
    table->entries[*address].is_used = false;
    return 0;
}

int open_table(struct fid_domain *parent, struct fi_av_attr *, struct fid_av **made, void *)
{
    static struct fi_ops base = {sizeof base, .close = close_table};
    static struct fi_ops_av calls = {sizeof calls, .insert = insert, .remove = remove_peer};
    ENTER((struct domain *)parent);
    struct table *table = malloc(sizeof *table);
    *table = (struct table){.fid = {.fid.ops = &base, .ops = &calls}, .domain = entered};
    entered->children++;
    *made = &table->fid;
    return 0;
}

static int close_queue(struct fid *fid)
{
    struct queue *queue = (struct queue *)fid;
    ENTER(queue->domain);
    RULE(!queue->endpoint, "a queue is closed before its endpoint");
    queue->domain->children--;
    if (queue->descriptor >= 0)
        close(queue->descriptor);
    free(queue);
    return 0;
}

static int control_queue(struct fid *fid, int command, void *argument)
{
    struct queue *queue = (struct queue *)fid;
    RULE(command == FI_GETWAIT && queue->descriptor >= 0, "the queue has no descriptor");
    *(int *)argument = queue->descriptor;
    return 0;
}

int open_queue(struct fid_domain *parent, struct fi_cq_attr *attributes, struct fid_cq **made, void *)
{
    static struct fi_ops base = {sizeof base, .close = close_queue, .control = control_queue};
    ENTER((struct domain *)parent);
    RULE(attributes->format == FI_CQ_FORMAT_MSG, "the double has one format of completions");
    bool waits = attributes->wait_obj != FI_WAIT_NONE;
    if (waits && !profile->has_descriptor)
        return -FI_ENOSYS;
    struct queue *queue = malloc(sizeof *queue);
    *queue = (struct queue){.fid = {.fid.ops = &base, .ops = &queue_calls}, .domain = entered,
                            .descriptor = waits ? epoll_create1(EPOLL_CLOEXEC) : -1};
    entered->children++;
    *made = &queue->fid;
    return 0;
}

static int close_endpoint(struct fid *fid)
{
    struct endpoint *endpoint = (struct endpoint *)fid;
    ENTER(endpoint->domain);
    RULE(!endpoint->regions, "an endpoint is closed while regions are bound to it");
    forget_traffic(endpoint);
    if (endpoint->socket >= 0)
        close(endpoint->socket);
    endpoint->table->endpoint = endpoint->queue->endpoint = NULL;
    endpoint->domain->children--;
    free(endpoint);
    return 0;
}

static int bind_endpoint(struct fid *fid, struct fid *other, uint64_t flags)
{
    struct endpoint *endpoint = (struct endpoint *)fid;
    ENTER(endpoint->domain);
    if (other->ops->close == close_table) {
        endpoint->table = (struct table *)other;
        endpoint->table->endpoint = endpoint;
    } else {
        RULE(flags == (FI_TRANSMIT | FI_RECV), "the queue must take every completion");
        endpoint->queue = (struct queue *)other;
        endpoint->queue->endpoint = endpoint;
    }
    return 0;
}

static void take_signal(int signal)
{
    _exit(signal);
}

static int enable(struct fid *fid, int command, void *)
{
    struct endpoint *endpoint = (struct endpoint *)fid;
    ENTER(endpoint->domain);
    RULE(command == FI_ENABLE && endpoint->table && endpoint->queue, "fi_enable comes too early");
    /* As opx does, for its shared memory. */
    signal(SIGTERM, take_signal);
    signal(SIGBUS, take_signal);
    int result = bind_socket(endpoint);
    if (!result && endpoint->queue->descriptor >= 0)
        epoll_ctl(endpoint->queue->descriptor, EPOLL_CTL_ADD, endpoint->socket,
                  &(struct epoll_event){.events = EPOLLIN});
    return result;
}

static int get_name(struct fid *fid, void *name, size_t *length)
{
    struct endpoint *endpoint = (struct endpoint *)fid;
    RULE(endpoint->socket >= 0 && *length >= sizeof endpoint->name, "fi_getname");
    memcpy(name, &endpoint->name, *length = sizeof endpoint->name);
    return 0;
}

static int get_option(struct fid *, int level, int option, void *value, size_t *length)
{
    const int emulated_write = -FI_PROV_SPECIFIC_EFA + 2;
    if (level != FI_OPT_ENDPOINT || option != emulated_write || strcmp(profile->name, "efa"))
        return -FI_ENOPROTOOPT;
    RULE(*length == sizeof(bool), "fi_getopt");
    *(bool *)value = getenv("POLYRAIL_TEST_OFI_OLD_EFA");
    return 0;
}

int open_endpoint(struct fid_domain *parent, struct fi_info *, struct fid_ep **made, void *)
{
    static struct fi_ops base = {sizeof base, .close = close_endpoint, .bind = bind_endpoint,
                                 .control = enable};
    static struct fi_ops_ep options = {sizeof options, .getopt = get_option};
    static struct fi_ops_cm names = {sizeof names, .getname = get_name};
    ENTER((struct domain *)parent);
    struct endpoint *endpoint = malloc(sizeof *endpoint);
    *endpoint = (struct endpoint){
        .fid = {.fid.ops = &base, .ops = &options, .cm = &names, .msg = &message_calls, .rma = &rma_calls},
        .domain = entered, .socket = -1, .random = 1};
    endpoint->name.realm = profile->realm ? strtoull(getenv(profile->realm), NULL, 16) : 0;
    RULE(getrandom(&endpoint->name.number, 8, 0) == 8, "no random bytes");
    entered->children++;
    *made = &endpoint->fid;
    return 0;
}
