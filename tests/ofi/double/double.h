/* A strict double of libfabric.so.1, which behaves as badly as a provider may.
 *
 * It reorders packets and completions, reads a buffer long after it was posted, moves nothing
 * between polls, and never reports an operation whose peer has died. It aborts on any call that
 * breaks a rule of libfabric's manual or of the provider's. Endpoints are Unix datagram sockets, so
 * it works across processes.
 *
 *   POLYRAIL_TEST_OFI           the provider: efa, cxi, opx, or strict, which demands everything
 *   POLYRAIL_TEST_OFI_DEVICES   the devices' PCI bus ids, with commas between
 *   POLYRAIL_TEST_OFI_CUT       while this file exists, the fabric carries nothing
 *   POLYRAIL_TEST_OFI_MINOR     the library claims to be this 1.x, not 2.1
 *   POLYRAIL_TEST_OFI_OLD_EFA   the device cannot write, as before the p5
 */
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <rdma/fi_cm.h>
#include <rdma/fi_ext.h>
#include <rdma/fi_rma.h>

#define LONGEST 8192

#define RULE(holds, text)                                                                          \
    do {                                                                                           \
        if (!(holds)) {                                                                            \
            fprintf(stderr, "libfabric double: %s\n", text);                                       \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

struct profile {
    const char *name, *device_format;
    int mr_mode;
    uint64_t mode;
    size_t key_size, inject_size, depth, speed;
    bool has_descriptor, takes_gpu_memory;
    /* An access with a bad key gets no answer. */
    bool drops_bad_access;
    /* The variable without which no domain opens. Different values do not hear each other. */
    const char *realm;
};

extern const struct profile *profile;

struct domain {
    struct fid_domain fid;
    atomic_bool is_entered;
    int children, mapped_keys;
    bool takes_gpu_memory;
    struct region *regions;
};

/* Never freed, so that the use of a closed one is caught. */
struct region {
    struct fid_mr fid;
    struct domain *domain;
    struct region *next;
    struct endpoint *endpoint;
    /* `bytes` is where the device finds what the program has at `start`. */
    char *start, *bytes;
    size_t length;
    uint64_t access, key;
    bool is_enabled, is_closed;
};

struct name {
    uint64_t realm, number;
};

struct table {
    struct fid_av fid;
    struct domain *domain;
    struct endpoint *endpoint;
    struct entry {
        struct name name;
        int operations;
        bool is_used;
    } *entries;
    size_t count;
};

struct queue {
    struct fid_cq fid;
    struct domain *domain;
    struct endpoint *endpoint;
    int descriptor;
};

struct list {
    struct operation **items;
    size_t count;
};

struct endpoint {
    struct fid_ep fid;
    struct domain *domain;
    struct table *table;
    struct queue *queue;
    struct name name;
    int socket, regions;
    unsigned random;
    uint64_t last_serial;
    size_t sends;
    struct list outgoing, unanswered, receives, unexpected, ended;
};

/* FI_THREAD_DOMAIN is the only model offered. ENTER lasts to the end of the block. */
struct domain *enter(struct domain *domain);
void leave(struct domain **domain);
#define ENTER(of) __attribute__((cleanup(leave), unused)) struct domain *entered = enter(of)

int open_endpoint(struct fid_domain *, struct fi_info *, struct fid_ep **, void *);
int open_queue(struct fid_domain *, struct fi_cq_attr *, struct fid_cq **, void *);
int open_table(struct fid_domain *, struct fi_av_attr *, struct fid_av **, void *);
int open_domain(struct fid_fabric *, struct fi_info *, struct fid_domain **, void *);
int try_wait(struct fid_fabric *, struct fid **, int);
bool has_monitor(void);

/* Where a peer's access lands, or NULL if it is not allowed. */
char *reach(struct endpoint *, uint64_t key, uint64_t offset, size_t length, uint64_t right);
/* Where the device finds an operation's local memory. */
char *reach_local(struct endpoint *, struct region *, char *, size_t length, uint64_t right);

/* traffic.c */
extern struct fi_ops_msg message_calls;
extern struct fi_ops_rma rma_calls;
extern struct fi_ops_cq queue_calls;
void forget_traffic(struct endpoint *);
int bind_socket(struct endpoint *);
