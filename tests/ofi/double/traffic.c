/* Messages, puts and gets. Everything moves within fi_cq_read, in a random order. */
#include "double.h"

#include <errno.h>
#include <sys/socket.h>
#include <sys/un.h>

enum kind { SEND, PUT, GET, ANSWER, RECEIVE };

struct packet {
    enum kind kind;
    int error;
    struct name from;
    uint64_t serial, key, offset;
    size_t length;
};

struct operation {
    struct packet packet;
    struct name to;
    /* The poster's, if the operation has a completion. */
    struct fi_context2 *context;
    struct region *region;
    fi_addr_t address;
    char *data;
    char copy[];
};

static void add(struct list *list, struct operation *operation)
{
    list->items = reallocarray(list->items, list->count + 1, sizeof *list->items);
    list->items[list->count++] = operation;
}

static struct operation *take(struct list *list, size_t index)
{
    struct operation *operation = list->items[index];
    list->items[index] = list->items[--list->count];
    return operation;
}

static struct operation *take_any(struct endpoint *endpoint, struct list *list)
{
    return take(list, rand_r(&endpoint->random) % list->count);
}

void forget_traffic(struct endpoint *endpoint)
{
    for (struct list *list = &endpoint->outgoing; list <= &endpoint->ended; list++) {
        while (list->count)
            free(take(list, 0));
        free(list->items);
    }
}

static struct sockaddr_un socket_address(struct name name)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    sprintf(address.sun_path + 1, "polyrail-test-ofi-%lx-%lx", name.realm, name.number);
    return address;
}

int bind_socket(struct endpoint *endpoint)
{
    struct sockaddr_un address = socket_address(endpoint->name);
    endpoint->socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    /* Room for the queues of several peers that do not read. */
    setsockopt(endpoint->socket, SOL_SOCKET, SO_SNDBUFFORCE, &(int){16 << 20}, sizeof(int));
    bool is_bound = endpoint->socket >= 0 && !bind(endpoint->socket, (void *)&address, sizeof address);
    return is_bound ? 0 : -errno;
}

static struct operation *copy_of(struct packet packet, const void *data, size_t length)
{
    struct operation *operation = malloc(sizeof *operation + length);
    *operation = (struct operation){.packet = packet, .address = FI_ADDR_UNSPEC};
    operation->packet.length = length;
    operation->data = memcpy(operation->copy, data, length);
    return operation;
}

static char *memory_of(struct endpoint *endpoint, struct operation *operation)
{
    const uint64_t rights[] = {[SEND] = FI_SEND, [PUT] = FI_WRITE, [GET] = FI_READ, [RECEIVE] = FI_RECV};
    if (!operation->context)
        return operation->data;
    return reach_local(endpoint, operation->region, operation->data, operation->packet.length,
                       rights[operation->packet.kind]);
}

static ssize_t post(struct fid_ep *fid, struct operation wanted, bool injects)
{
    struct endpoint *endpoint = (struct endpoint *)fid;
    ENTER(endpoint->domain);
    bool receives = wanted.packet.kind == RECEIVE;
    RULE(wanted.packet.length <= (injects ? profile->inject_size : LONGEST), "a message is too long");
    RULE(injects || wanted.context, "an operation has no context");
    if (!receives) {
        RULE(wanted.address < endpoint->table->count && endpoint->table->entries[wanted.address].is_used,
             "the peer is not in the table");
        wanted.to = endpoint->table->entries[wanted.address].name;
    }
    if ((receives ? endpoint->receives.count : endpoint->sends) >= profile->depth ||
        rand_r(&endpoint->random) % 16 == 0)
        return -FI_EAGAIN;

    struct operation *operation = copy_of(wanted.packet, wanted.data, injects ? wanted.packet.length : 0);
    if (injects) {
        operation->to = wanted.to;
    } else {
        *operation = wanted;
        memory_of(endpoint, operation);
        if (profile->mode & FI_CONTEXT2)
            for (int word = 0; word < 8; word++)
                wanted.context->internal[word] = operation;
        if (!receives)
            endpoint->table->entries[wanted.address].operations++;
    }
    operation->packet.serial = ++endpoint->last_serial;
    endpoint->sends += !receives;
    add(receives ? &endpoint->receives : &endpoint->outgoing, operation);
    return 0;
}

static ssize_t post_receive(struct fid_ep *fid, void *data, size_t length, void *desc, fi_addr_t,
                            void *context)
{
    struct packet packet = {.kind = RECEIVE, .length = length};
    return post(fid, (struct operation){packet, .context = context, desc, FI_ADDR_UNSPEC, data}, false);
}

static ssize_t post_send(struct fid_ep *fid, const void *data, size_t length, void *desc,
                         fi_addr_t peer, void *context)
{
    struct packet packet = {.kind = SEND, .length = length};
    return post(fid, (struct operation){packet, .context = context, desc, peer, (char *)data}, false);
}

static ssize_t inject(struct fid_ep *fid, const void *data, size_t length, fi_addr_t peer)
{
    struct packet packet = {.kind = SEND, .length = length};
    return post(fid, (struct operation){packet, .address = peer, (char *)data}, true);
}

static ssize_t transfer(struct fid_ep *fid, enum kind kind, const struct fi_msg_rma *message)
{
    const struct fi_rma_iov *far = message->rma_iov;
    RULE(message->iov_count == 1 && message->rma_iov_count == 1 && far->len == message->msg_iov->iov_len,
         "a transfer has one part");
    struct packet packet = {.kind = kind, .key = far->key, .offset = far->addr, .length = far->len};
    struct operation wanted = {packet, .context = message->context, message->desc[0], message->addr,
                               message->msg_iov->iov_base};
    return post(fid, wanted, false);
}

static ssize_t put(struct fid_ep *fid, const struct fi_msg_rma *message, uint64_t flags)
{
    RULE(flags & FI_DELIVERY_COMPLETE, "the put would complete before it has landed");
    return transfer(fid, PUT, message);
}

static ssize_t get(struct fid_ep *fid, const struct fi_msg_rma *message, uint64_t)
{
    return transfer(fid, GET, message);
}

struct fi_ops_msg message_calls = {sizeof message_calls, .recv = post_receive, .send = post_send,
                                   .inject = inject};
struct fi_ops_rma rma_calls = {sizeof rma_calls, .readmsg = get, .writemsg = put};

static void transmit(struct endpoint *endpoint)
{
    const char *cut = getenv("POLYRAIL_TEST_OFI_CUT");
    if (!endpoint->outgoing.count || (cut && !access(cut, F_OK)))
        return;
    for (size_t tries = 1 + rand_r(&endpoint->random) % 8; tries-- && endpoint->outgoing.count;) {
        struct operation *operation = take_any(endpoint, &endpoint->outgoing);
        struct packet *packet = &operation->packet;
        char *memory = memory_of(endpoint, operation);
        packet->from = endpoint->name;
        struct iovec parts[] = {{packet, sizeof *packet},
                                {memory, packet->kind == GET ? 0 : packet->length}};
        struct sockaddr_un address = socket_address(operation->to);
        struct msghdr message = {&address, sizeof address, .msg_iov = parts, .msg_iovlen = 2};
        bool is_heard = operation->to.realm == endpoint->name.realm;
        int error = !is_heard ? ECONNREFUSED : sendmsg(endpoint->socket, &message, 0) < 0 ? errno : 0;
        RULE(error != EFAULT, "the memory of an operation in flight is gone");
        if (error == EAGAIN) {
            add(&endpoint->outgoing, operation);
        } else if (!operation->context) {
            endpoint->sends -= packet->kind == SEND;
            free(operation);
        } else {
            /* A peer that has died leaves its operations unanswered for good, but frees the queue. */
            endpoint->sends--;
            add(packet->kind == SEND && !error ? &endpoint->ended : &endpoint->unanswered, operation);
        }
    }
}

static void serve(struct endpoint *endpoint, struct packet packet, const char *data)
{
    bool puts = packet.kind == PUT;
    char *memory = reach(endpoint, packet.key, packet.offset, packet.length,
                         puts ? FI_REMOTE_WRITE : FI_REMOTE_READ);
    if (!memory && profile->drops_bad_access)
        return;
    if (memory && puts)
        memcpy(memory, data, packet.length);
    struct packet answer = {.kind = ANSWER, .error = memory ? 0 : FI_EACCES, .serial = packet.serial};
    struct operation *operation = copy_of(answer, memory ?: data, memory && !puts ? packet.length : 0);
    operation->to = packet.from;
    add(&endpoint->outgoing, operation);
}

static void take_answer(struct endpoint *endpoint, struct packet packet, const char *data)
{
    for (size_t index = 0; index < endpoint->unanswered.count; index++)
        if (endpoint->unanswered.items[index]->packet.serial == packet.serial) {
            struct operation *operation = take(&endpoint->unanswered, index);
            memcpy(memory_of(endpoint, operation), data, packet.length);
            operation->packet.error = packet.error;
            return add(&endpoint->ended, operation);
        }
}

static void take_in(struct endpoint *endpoint)
{
    struct {
        struct packet packet;
        char data[LONGEST];
    } arrived;
    for (int count = 0; count < 16 && recv(endpoint->socket, &arrived, sizeof arrived, 0) > 0; count++)
        if (arrived.packet.kind == SEND)
            add(&endpoint->unexpected, copy_of(arrived.packet, arrived.data, arrived.packet.length));
        else if (arrived.packet.kind == ANSWER)
            take_answer(endpoint, arrived.packet, arrived.data);
        else
            serve(endpoint, arrived.packet, arrived.data);

    while (endpoint->unexpected.count && endpoint->receives.count) {
        struct operation *message = take_any(endpoint, &endpoint->unexpected);
        struct operation *receive = take_any(endpoint, &endpoint->receives);
        char *memory = memory_of(endpoint, receive);
        RULE(message->packet.length <= receive->packet.length, "a message is longer than its buffer");
        memcpy(memory, message->data, receive->packet.length = message->packet.length);
        free(message);
        add(&endpoint->ended, receive);
    }
}

static void *retire(struct endpoint *endpoint, struct operation *operation)
{
    struct fi_context2 *context = operation->context;
    for (int word = 0; word < 8 && profile->mode & FI_CONTEXT2; word++)
        RULE(context->internal[word] == operation, "a context changed while it was in use");
    if (operation->address != FI_ADDR_UNSPEC)
        endpoint->table->entries[operation->address].operations--;
    free(operation);
    return context;
}

static ssize_t read_queue(struct fid_cq *fid, void *buffer, size_t most)
{
    struct endpoint *endpoint = ((struct queue *)fid)->endpoint;
    ENTER(endpoint->domain);
    take_in(endpoint);
    transmit(endpoint);
    for (size_t index = 0; index < endpoint->ended.count; index++)
        if (endpoint->ended.items[index]->packet.error)
            return -FI_EAVAIL;
    struct fi_cq_msg_entry *entries = buffer;
    size_t count = 0;
    for (; count < most && endpoint->ended.count; count++) {
        struct operation *operation = take_any(endpoint, &endpoint->ended);
        size_t length = operation->packet.kind == RECEIVE ? operation->packet.length : 0;
        entries[count] = (struct fi_cq_msg_entry){retire(endpoint, operation), .len = length};
    }
    return count ? (ssize_t)count : -FI_EAGAIN;
}

static ssize_t read_failure(struct fid_cq *fid, struct fi_cq_err_entry *entry, uint64_t)
{
    struct endpoint *endpoint = ((struct queue *)fid)->endpoint;
    ENTER(endpoint->domain);
    for (size_t index = 0; index < endpoint->ended.count; index++)
        if ((entry->err = endpoint->ended.items[index]->packet.error)) {
            entry->op_context = retire(endpoint, take(&endpoint->ended, index));
            return 1;
        }
    return -FI_EAGAIN;
}

struct fi_ops_cq queue_calls = {sizeof queue_calls, .read = read_queue, .readerr = read_failure};

int try_wait(struct fid_fabric *, struct fid **fids, int)
{
    struct queue *queue = (struct queue *)fids[0];
    ENTER(queue->domain);
    RULE(queue->descriptor >= 0, "fi_trywait needs a wait object");
    struct endpoint *endpoint = queue->endpoint;
    bool has_work = endpoint->outgoing.count || endpoint->ended.count || endpoint->unexpected.count;
    return has_work ? -FI_EAGAIN : 0;
}
