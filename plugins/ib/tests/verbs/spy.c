/* Preloaded into the tests, between the plugin and the real libibverbs. It counts the work that
 * the plugin asks for, and loses datagrams on request. A firewall could not do that, as packets
 * between two queue pairs of one Soft-RoCE device never reach the network stack. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* In the order of `Count` in guest/spy.rs. */
enum { POSTS, SENDS, INLINE, SIGNALLED, RECEIVE_POSTS, READS, WRITES, ATOMICS, DATAGRAMS, LOST,
       REGISTRATIONS, RELAXED, ALLOCATIONS, PAIRS, SIGNALLED_WRITES, COUNTS };
static _Atomic uint64_t counts[COUNTS];
static _Thread_local uint64_t own[COUNTS] __attribute__((tls_model("initial-exec")));
static _Atomic unsigned loss_percent;
static _Atomic uint64_t draws;
/* The RC queue pairs that rxe0 has now, and the most that it has had at once. */
static _Atomic unsigned pairs, most_pairs;
static struct ibv_context_ops real;

/* No queue pair has this number, and it is not the one for multicast. */
enum { NOWHERE = 0xfffffe };

uint64_t spy_count(unsigned which) { return counts[which]; }

uint64_t spy_count_own(unsigned which) { return own[which]; }

static void tally(unsigned which, unsigned amount)
{
    counts[which] += amount;
    own[which] += amount;
}

void spy_lose(unsigned percent) { loss_percent = percent; }

/* Also starts the next measurement. */
uint64_t spy_most_pairs(unsigned unused) { return atomic_exchange(&most_pairs, pairs); }

/* For the ranks of a job, which are not the test's own process. */
__attribute__((constructor)) static void start(void)
{
    const char *percent = getenv("POLYRAIL_TEST_LOSS");
    if (percent) {
        loss_percent = atoi(percent);
        draws = (uint64_t)getpid() << 32;
    }
}

__attribute__((destructor)) static void report(void)
{
    if (getenv("POLYRAIL_TEST_REPORT") && counts[POSTS])
        dprintf(2, "spy: reads=%lu pairs=%lu datagrams=%lu lost=%lu\n", counts[READS], counts[PAIRS],
                counts[DATAGRAMS], counts[LOST]);
}

/* One datagram of each run is lost, at a random place, so the share does not vary by chance. */
static int draw_loss(unsigned percent)
{
    uint64_t run = 100 / percent, draw = draws++, bits = (draw / run + 1) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93;
    return (bits >> 32) % run == draw % run;
}

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *work, struct ibv_send_wr **bad)
{
    tally(POSTS, 1);
    if (work->opcode == IBV_WR_SEND || work->opcode == IBV_WR_SEND_WITH_IMM) {
        tally(SENDS, 1);
        tally(INLINE, !!(work->send_flags & IBV_SEND_INLINE));
        tally(SIGNALLED, !!(work->send_flags & IBV_SEND_SIGNALED));
    }
    tally(READS, work->opcode == IBV_WR_RDMA_READ);
    if (work->opcode == IBV_WR_RDMA_WRITE && work->num_sge > 0) {
        tally(WRITES, 1);
        tally(SIGNALLED_WRITES, !!(work->send_flags & IBV_SEND_SIGNALED));
    }
    tally(ATOMICS, work->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ||
                       work->opcode == IBV_WR_ATOMIC_CMP_AND_SWP);
    if (pair->qp_type == IBV_QPT_UD) {
        tally(DATAGRAMS, 1);
        unsigned percent = loss_percent;
        if (percent && draw_loss(percent)) {
            tally(LOST, 1);
            work->wr.ud.remote_qpn = NOWHERE;
        }
    }
    return real.post_send(pair, work, bad);
}

static int post_srq_recv(struct ibv_srq *queue, struct ibv_recv_wr *work, struct ibv_recv_wr **bad)
{
    tally(RECEIVE_POSTS, 1);
    return real.post_srq_recv(queue, work, bad);
}

/* The plugin is loaded on its own, so RTLD_NEXT would not find its libraries. */
static void *verb(const char *name)
{
    return dlsym(dlopen("libibverbs.so.1", RTLD_NOW), name);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = ((__typeof__(&ibv_open_device))verb("ibv_open_device"))(device);
    if (context) {
        real = context->ops;
        context->ops.post_send = post_send;
        context->ops.post_srq_recv = post_srq_recv;
    }
    return context;
}

static int is_watched(struct ibv_qp *pair)
{
    return pair->qp_type == IBV_QPT_RC && !strcmp(pair->context->device->name, "rxe0");
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted)
{
    tally(PAIRS, wanted->qp_type == IBV_QPT_RC);
    struct ibv_qp *pair = ((__typeof__(&ibv_create_qp))verb("ibv_create_qp"))(domain, wanted);
    if (pair && is_watched(pair)) {
        unsigned now = ++pairs, most = most_pairs;
        while (now > most && !atomic_compare_exchange_weak(&most_pairs, &most, now)) {
        }
    }
    return pair;
}

int ibv_destroy_qp(struct ibv_qp *pair)
{
    pairs -= is_watched(pair);
    return ((__typeof__(&ibv_destroy_qp))verb("ibv_destroy_qp"))(pair);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *address, size_t length, uint64_t iova,
                                unsigned access)
{
    __typeof__(&ibv_reg_mr_iova2) real_register = verb("ibv_reg_mr_iova2");
    /* The plugin's own buffers are strict and closed to peers, but for a beacon of one word. */
    tally(REGISTRATIONS, access != IBV_ACCESS_LOCAL_WRITE && length > 8);
    tally(RELAXED, !!(access & IBV_ACCESS_RELAXED_ORDERING));
    return real_register(domain, address, length, iova, access);
}

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);

void *malloc(size_t size) { return tally(ALLOCATIONS, 1), __libc_malloc(size); }

void *calloc(size_t count, size_t size) { return tally(ALLOCATIONS, 1), __libc_calloc(count, size); }

void *realloc(void *block, size_t size) { return tally(ALLOCATIONS, 1), __libc_realloc(block, size); }
