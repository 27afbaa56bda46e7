/* A double of libugni that works across processes. A broken rule ends the process.
 *
 * POLYRAIL_TEST_GNI names the file that the processes share, and POLYRAIL_TEST_GNI_DEVICE is `aries`,
 * `gemini` or `none`. The job's cookie is 4242, and its protection tag 7.
 */
#pragma once
#define _GNU_SOURCE
#include "ugni.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define RULE(holds, text) ((holds) ? (void)0 : broken(__func__, text))
/* Holds the fabric's one lock until the end of the function. */
#define LOCKED __attribute__((cleanup(unlock))) int locked = lock()

enum { NIC_ADDRESS = 5, COOKIE = 4242, TAG = 7 };
enum { DOMAINS = 512, REGIONS = 8192, ARRIVAL_QUEUES = 256, ARRIVALS = 64, DATAGRAMS = 2048 };

struct region {
    uint64_t serial, start, end;
    int pid, arrivals;
    bool writable;
};

/* Far shorter than what is asked for, so that it overruns. */
struct arrivals {
    bool used, overran;
    uint32_t first, count, writers[ARRIVALS];
};

struct datagram {
    uint32_t owner, peer;
    uint64_t id;
    gni_post_state_t state;
    uint8_t text[GNI_DATAGRAM_MAXSIZE], answer[GNI_DATAGRAM_MAXSIZE];
};

extern struct fabric {
    bool ready;
    pthread_mutex_t lock;
    uint64_t last_serial;
    uint32_t instances[DOMAINS];
    struct region regions[REGIONS];
    struct arrivals arrivals[ARRIVAL_QUEUES];
    struct datagram datagrams[DATAGRAMS];
} *fabric;

struct domain {
    uint32_t instance, cookie, children;
    uint8_t tag;
    bool attached;
};

/* A send or post whose completion has not been taken. */
struct work {
    struct endpoint *endpoint;
    gni_post_descriptor_t *post;
    uint32_t message;
    const void *parts[2];
    uint32_t lengths[2];
    uint64_t digest;
    bool failed;
};

struct queue {
    struct domain *domain;
    uint32_t depth, count, users;
    int arrivals;
    gni_post_descriptor_t *reported;
    struct work works[];
};

struct endpoint {
    struct queue *queue;
    uint32_t peer, signature, in_flight;
    struct datagram *datagram;
    void *answer;
    bool paired, holding;
    gni_smsg_attr_t here, there;
    uint64_t sent, received;
};

/* What tests read and set, in this process. */
extern __attribute__((visibility("default"))) struct controls {
    uint64_t sends, registrations, fma_bytes, bte_bytes;
    /* How many of the next posts fail for good, or in passing. */
    uint64_t failures, glitches;
    uint64_t overrun;
} ugni_controls;

_Noreturn void broken(const char *call, const char *text);
int lock(void);
void unlock(int *);
/* True now and then. */
bool by_chance(void);
bool is_aries(void);
struct region *region_of(gni_mem_handle_t, uint64_t address, uint64_t length);
/* Moves bytes to or from a region, and says whether it could. */
bool reach(gni_mem_handle_t, uint64_t address, void *local, uint64_t length, bool write);
void notify(gni_mem_handle_t, uint32_t writer);
/* A place for a completion, or NULL. */
struct work *add_work(struct endpoint *);
uint64_t digest(const struct work *);
