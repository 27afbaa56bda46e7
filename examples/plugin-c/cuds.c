/*
 * A Polyrail transport over Unix sequenced-packet sockets, with wake-up, a counter and a check.
 *
 * Each message is one packet: the header's length in a byte, the header, and the payload. The
 * kernel takes a packet whole or not at all, so a send is never left pending.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <errno.h>
#include <inttypes.h>
#include <polyrail/plugin.h>
#include <stdbool.h>
#include <sys/epoll.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* The longest payload that a receiver takes, whatever the sender's settings. */
#define PAYLOAD_LIMIT 65536
#define LISTENER UINT64_MAX
#define BURST 16

/* The host never looks inside these two, so the plugin defines them. */
struct PolyrailTransportState {
    size_t max_payload;
};

struct PolyrailInterfaceState {
    uint8_t address[8];
    int listener;
    int epoll;
    int *sockets; /* By connection id; -1 if it is not in use. */
    size_t capacity;
    uint64_t blocked_sends;
    uint8_t packet[1 + POLYRAIL_MAX_HEADER + PAYLOAD_LIMIT];
};

typedef PolyrailTransportState Transport;
typedef PolyrailInterfaceState Interface;

static PolyrailStatus cuds_start(const PolyrailStartup *startup, Transport **transport,
                                 PolyrailErrorText *error)
{
    uint64_t max_payload = polyrail_setting_number(startup, "max_payload");
    if (max_payload < POLYRAIL_MIN_PAYLOAD || max_payload > PAYLOAD_LIMIT)
        return polyrail_fail(error, POLYRAIL_STATUS_UNAVAILABLE,
                             "cuds.max_payload is %" PRIu64 "; set it from %d to %d", max_payload,
                             POLYRAIL_MIN_PAYLOAD, PAYLOAD_LIMIT);
    if (!(*transport = malloc(sizeof **transport)))
        return polyrail_fail(error, POLYRAIL_STATUS_EXHAUSTED, "out of memory");
    (*transport)->max_payload = max_payload;
    return POLYRAIL_STATUS_OK;
}

static void cuds_stop(Transport *transport)
{
    free(transport);
}

static uint32_t cuds_device_count(Transport *transport)
{
    (void)transport;
    return 1;
}

static PolyrailStatus cuds_describe(Transport *transport, uint32_t device, PolyrailDeviceInfo *info,
                                    PolyrailErrorText *error)
{
    (void)device, (void)error;
    *info = (PolyrailDeviceInfo){
        .name = POLYRAIL_TEXT("unix"),
        /* The socket's name is random, so whoever answers to it owns the address. */
        .flags = POLYRAIL_DEVICE_FLAGS_INTRA_NODE | POLYRAIL_DEVICE_FLAGS_CONNECT_PROVES,
        .max_payload = transport->max_payload,
        /* Estimates serve. These rank the transport below shared memory and above TCP. */
        .costs = {.latency_ns = 3000, .overhead_ns = 1000, .bandwidth = 5000000000, .poll_ns = 300},
    };
    return POLYRAIL_STATUS_OK;
}

/* A name in the abstract namespace, which leaves no file behind. */
static struct sockaddr_un socket_name(const uint8_t address[8])
{
    struct sockaddr_un name = {.sun_family = AF_UNIX, .sun_path = "\0polyrail-cuds-"};
    char *digits = strchr(name.sun_path + 1, 0);
    for (size_t i = 0; i < 8; i++)
        snprintf(digits + 2 * i, 3, "%02x", address[i]);
    return name;
}

static int new_socket(void)
{
    return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static bool watch(Interface *self, int operation, int socket, uint64_t id, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.u64 = id};
    return epoll_ctl(self->epoll, operation, socket, &event) == 0;
}

static void cuds_disconnect(Interface *self, PolyrailConnectionId id, const PolyrailEvents *events)
{
    (void)events; /* No token is ever held, and what was sent is already in the peer's socket. */
    if (id < self->capacity && self->sockets[id] >= 0) {
        watch(self, EPOLL_CTL_DEL, self->sockets[id], id, 0);
        close(self->sockets[id]);
        self->sockets[id] = -1;
    }
}

static void cuds_close(Interface *self, const PolyrailEvents *events)
{
    for (size_t id = 0; id < self->capacity; id++)
        cuds_disconnect(self, id, events);
    close(self->listener);
    close(self->epoll);
    free(self->sockets);
    free(self);
}

static PolyrailStatus cuds_open(Transport *transport, uint32_t device, Interface **opened,
                                PolyrailErrorText *error)
{
    (void)transport, (void)device;
    Interface *self = calloc(1, sizeof *self);
    if (!self)
        return polyrail_fail(error, POLYRAIL_STATUS_EXHAUSTED, "out of memory");
    self->listener = new_socket();
    self->epoll = epoll_create1(EPOLL_CLOEXEC);
    bool made = self->listener >= 0 && self->epoll >= 0 && getrandom(self->address, 8, 0) == 8;
    struct sockaddr_un name = socket_name(self->address);
    if (!made || bind(self->listener, (struct sockaddr *)&name, sizeof name) ||
        listen(self->listener, SOMAXCONN) ||
        !watch(self, EPOLL_CTL_ADD, self->listener, LISTENER, EPOLLIN)) {
        polyrail_fail(error, POLYRAIL_STATUS_FAILED, "cannot listen: %s", strerror(errno));
        cuds_close(self, NULL);
        return POLYRAIL_STATUS_FAILED;
    }
    *opened = self;
    return POLYRAIL_STATUS_OK;
}

static PolyrailBytes cuds_address(Interface *self)
{
    return polyrail_bytes(self->address, sizeof self->address);
}

static PolyrailStatus cuds_reach(Interface *self, PolyrailBytes address, PolyrailReach *reach,
                                 PolyrailErrorText *error)
{
    if (address.length != sizeof self->address)
        return polyrail_fail(error, POLYRAIL_STATUS_INVALID, "a cuds address has 8 bytes");
    *reach = POLYRAIL_REACH_DIRECT;
    return POLYRAIL_STATUS_OK;
}

/* Stores a connected socket under the host's id for it. */
static bool adopt(Interface *self, PolyrailConnectionId id, int socket)
{
    if (id >= self->capacity) {
        size_t capacity = 2 * (size_t)id + 1;
        int *sockets = realloc(self->sockets, capacity * sizeof *sockets);
        if (!sockets)
            return false;
        self->sockets = sockets;
        while (self->capacity < capacity)
            sockets[self->capacity++] = -1;
    }
    if (!watch(self, EPOLL_CTL_ADD, socket, id, EPOLLIN))
        return false;
    self->sockets[id] = socket;
    return true;
}

static PolyrailStatus cuds_connect(Interface *self, PolyrailConnectionId id, PolyrailBytes address,
                                   PolyrailErrorText *error)
{
    PolyrailReach reach;
    if (cuds_reach(self, address, &reach, error) < 0)
        return POLYRAIL_STATUS_INVALID;
    struct sockaddr_un name = socket_name(address.data);
    int socket = new_socket();
    if (socket >= 0 && connect(socket, (struct sockaddr *)&name, sizeof name) == 0 &&
        adopt(self, id, socket))
        return POLYRAIL_STATUS_OK;
    polyrail_fail(error, POLYRAIL_STATUS_UNREACHABLE, "cannot connect: %s", strerror(errno));
    close(socket);
    return POLYRAIL_STATUS_UNREACHABLE;
}

static PolyrailStatus cuds_send(Interface *self, PolyrailConnectionId id,
                                const PolyrailMessage *message, PolyrailErrorText *error)
{
    int socket = id < self->capacity ? self->sockets[id] : -1;
    uint8_t header_length = message->header.length;
    struct iovec parts[2 + POLYRAIL_MAX_PARTS] = {
        {&header_length, 1},
        {(void *)message->header.data, header_length},
    };
    for (size_t i = 0; i < message->part_count; i++)
        parts[2 + i] = (struct iovec){(void *)message->parts[i].data, message->parts[i].length};
    struct msghdr packet = {.msg_iov = parts, .msg_iovlen = 2 + message->part_count};
    if (sendmsg(socket, &packet, MSG_NOSIGNAL) >= 0)
        return POLYRAIL_STATUS_OK;
    self->blocked_sends += errno == EAGAIN;
    /* Asking for EPOLLOUT lets a sleeping worker wake when there is room. */
    if (errno == EAGAIN && watch(self, EPOLL_CTL_MOD, socket, id, EPOLLIN | EPOLLOUT))
        return POLYRAIL_STATUS_WOULD_BLOCK;
    polyrail_fail(error, POLYRAIL_STATUS_UNREACHABLE, "cannot send: %s", strerror(errno));
    shutdown(socket, SHUT_RDWR); /* Whatever the cause, `lost` has to follow. */
    return POLYRAIL_STATUS_UNREACHABLE;
}

static void accept_one(Interface *self, const PolyrailEvents *events)
{
    int socket = accept4(self->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (socket < 0)
        return;
    PolyrailConnectionId id = events->accepted(events->state, POLYRAIL_LISTENER_ID_NONE);
    if (id != POLYRAIL_CONNECTION_ID_REFUSED && adopt(self, id, socket))
        return;
    if (id != POLYRAIL_CONNECTION_ID_REFUSED)
        events->lost(events->state, id, polyrail_text(strerror(errno)));
    close(socket);
}

/* Delivers some packets. Returns why the connection is lost, or NULL. */
static const char *receive(Interface *self, PolyrailConnectionId id, const PolyrailEvents *events)
{
    for (int count = 0; count < BURST; count++) {
        ssize_t length = recv(self->sockets[id], self->packet, sizeof self->packet, MSG_TRUNC);
        /* A peer that closed with input unread shows as ECONNRESET ahead of its last packets. */
        if (length < 0)
            return errno == EAGAIN || errno == ECONNRESET ? NULL : strerror(errno);
        if (length == 0)
            return "the peer closed the connection";
        size_t size = length, header = self->packet[0];
        if (size > sizeof self->packet || !header || header > POLYRAIL_MAX_HEADER || header >= size)
            return "the peer sent a malformed packet";
        PolyrailBytes payload = polyrail_bytes(self->packet + 1 + header, size - 1 - header);
        if (events->message(events->state, id, polyrail_bytes(self->packet + 1, header), payload) ==
            POLYRAIL_FLOW_ENOUGH)
            break;
    }
    return NULL;
}

static PolyrailStatus cuds_progress(Interface *self, const PolyrailEvents *events,
                                    PolyrailProgressFlags flags, PolyrailErrorText *error)
{
    (void)flags; /* One epoll_wait finds new connections too, so nothing waits for housekeeping. */
    struct epoll_event ready[BURST];
    int count = epoll_wait(self->epoll, ready, BURST, 0);
    if (count < 0 && errno != EINTR)
        return polyrail_fail(error, POLYRAIL_STATUS_FAILED, "cannot poll: %s", strerror(errno));
    for (int i = 0; i < count; i++) {
        uint64_t id = ready[i].data.u64;
        if (id == LISTENER) {
            accept_one(self, events);
            continue;
        }
        if (ready[i].events & EPOLLOUT)
            watch(self, EPOLL_CTL_MOD, self->sockets[id], id, EPOLLIN);
        const char *reason = receive(self, id, events);
        if (reason) {
            cuds_disconnect(self, id, events); /* So that it is reported only once. */
            events->lost(events->state, id, polyrail_text(reason));
        }
    }
    return count > 0 ? POLYRAIL_STATUS_OK : POLYRAIL_STATUS_WOULD_BLOCK;
}

static int32_t cuds_descriptor(Interface *self)
{
    return self->epoll;
}

/* All waiting work is in the kernel, where it keeps the descriptor readable. */
static PolyrailStatus cuds_arm(Interface *self, PolyrailErrorText *error)
{
    (void)self, (void)error;
    return POLYRAIL_STATUS_OK;
}

static const PolyrailSettingInfo settings[] = {{
    .name = POLYRAIL_TEXT("max_payload"),
    .kind = POLYRAIL_SETTING_KIND_SIZE,
    .default_value = POLYRAIL_TEXT("32 KiB"),
    .help = POLYRAIL_TEXT("The longest payload of one message. The host splits longer ones."),
}};

static const PolyrailBytes transports[] = {POLYRAIL_TEXT("cuds")};

static const PolyrailModuleTable module = {
    .name = POLYRAIL_TEXT("cuds"),
    .version = POLYRAIL_TEXT("1.0.0"),
    .settings = settings,
    .setting_count = 1,
    .transports = transports,
    .transport_count = 1,
};

static const PolyrailTransportTable transport_table = {
    .start = cuds_start,
    .stop = cuds_stop,
    .device_count = cuds_device_count,
    .describe = cuds_describe,
    .open = cuds_open,
    .close = cuds_close,
    .address = cuds_address,
    .reach = cuds_reach,
    .connect = cuds_connect,
    .disconnect = cuds_disconnect,
    .send = cuds_send,
    .progress = cuds_progress,
};

static const PolyrailWakeupTable wakeup_table = {.descriptor = cuds_descriptor, .arm = cuds_arm};

#ifdef POLYRAIL_TRANSPORTS /* Not in 0.1.0. */
/* `polyrail stat` shows these for each interface. */
static size_t cuds_list(Transport *transport, const PolyrailCounterInfo **list)
{
    static const PolyrailCounterInfo counters[] = {{
        .name = POLYRAIL_TEXT("blocked_sends"),
        .kind = POLYRAIL_COUNTER_KIND_TOTAL,
        .help = POLYRAIL_TEXT("Sends that found the socket full."),
    }};
    (void)transport;
    *list = counters;
    return 1;
}

static void cuds_read(Interface *self, uint64_t *values, size_t count)
{
    if (count > 0)
        values[0] = self->blocked_sends;
}

/* `polyrail doctor` runs this, even where the transport cannot start. */
static PolyrailStatus cuds_check(const PolyrailStartup *startup, const PolyrailFindings *findings,
                                 PolyrailErrorText *error)
{
    (void)startup, (void)error;
    int socket = new_socket();
    if (socket < 0) {
        findings->add(findings->state, POLYRAIL_SEVERITY_BROKEN,
                      polyrail_text("no Unix socket can be made; let the sandbox allow AF_UNIX"));
        return POLYRAIL_STATUS_OK;
    }
    close(socket);
    findings->add(findings->state, POLYRAIL_SEVERITY_OK, polyrail_text("Unix sockets can be made"));
    return POLYRAIL_STATUS_OK;
}

static const PolyrailCountersTable counters_table = {.list = cuds_list, .read = cuds_read};
static const PolyrailChecksTable checks_table = {.run = cuds_check};

/* A job that does not allow this transport never loads the file. */
POLYRAIL_TRANSPORTS(cuds, "cuds");
#endif /* Not in 0.1.0. */

POLYRAIL_PLUGIN(cuds, id, transport)
{
    (void)transport; /* There is only one. */
    switch (id) {
    case POLYRAIL_TABLE_ID_MODULE:
        return POLYRAIL_TABLE(module);
    case POLYRAIL_TABLE_ID_TRANSPORT:
        return POLYRAIL_TABLE(transport_table);
    case POLYRAIL_TABLE_ID_WAKEUP:
        return POLYRAIL_TABLE(wakeup_table);
#ifdef POLYRAIL_TRANSPORTS /* Not in 0.1.0. */
    case POLYRAIL_TABLE_ID_COUNTERS:
        return POLYRAIL_TABLE(counters_table);
    case POLYRAIL_TABLE_ID_CHECKS:
        return POLYRAIL_TABLE(checks_table);
#endif /* Not in 0.1.0. */
    default:
        return POLYRAIL_NO_TABLE;
    }
}
