/* Preloaded into ucx_perftest, on either library. It counts what each operation asks of libibverbs,
 * from the end of the warm-up to the end of the test, and prints a line for each test.
 *
 * A byte counts as copied once if the device takes it from, or gives it to, other memory than the
 * program's buffer; once more if it goes inline; and once more if it is sent, since the receiver then
 * copies it out of its own buffer. The buffer is filled with a mark, so headers are not counted. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { POSTS, DOORBELLS, COMPLETIONS, REGISTRATIONS, COPIED, COUNTS };
/* The target of a run of puts waits for one that ends in LAST_PUT. */
enum { MARK = 0xa5, LEAST_RUN = 8, LAST_PUT = 1 };
static _Atomic uint64_t counts[COUNTS];
static struct ibv_context_ops real;
/* The test under way. Only the program's thread changes these. */
static const char *volatile operation;
static volatile uintptr_t buffer;
static volatile size_t length;
static long calls, warm_up;

static uint64_t marked(const struct ibv_sge *piece)
{
    const unsigned char *bytes = (void *)(uintptr_t)piece->addr;
    uint64_t count = 0, run = 0;
    for (uint32_t index = 0; index < piece->length; index++) {
        run = bytes[index] == MARK ? run + 1 : 0;
        count += run == LEAST_RUN ? run : run > LEAST_RUN;
    }
    return count;
}

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *first, struct ibv_send_wr **bad)
{
    counts[DOORBELLS]++;
    for (struct ibv_send_wr *work = first; work; work = work->next) {
        int is_send = work->opcode == IBV_WR_SEND || work->opcode == IBV_WR_SEND_WITH_IMM;
        counts[POSTS]++;
        for (struct ibv_sge *piece = work->sg_list; piece < work->sg_list + work->num_sge; piece++) {
            int is_staged = piece->addr - buffer >= length;
            int copies = is_staged + !!(work->send_flags & IBV_SEND_INLINE) + is_send;
            int is_whole = !is_staged || work->opcode == IBV_WR_RDMA_READ;
            counts[COPIED] += copies * (is_whole ? piece->length : marked(piece));
        }
    }
    return real.post_send(pair, first, bad);
}

static int poll_cq(struct ibv_cq *queue, int most, struct ibv_wc *completions)
{
    int count = real.poll_cq(queue, most, completions);
    counts[COMPLETIONS] += count > 0 ? count : 0;
    return count;
}

/* Both libraries load libibverbs on their own, so RTLD_NEXT would not find it. */
#define VERB(name) ((__typeof__(&name))dlsym(dlopen("libibverbs.so.1", RTLD_NOW), #name))

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = VERB(ibv_open_device)(device);
    if (context) {
        real = context->ops;
        context->ops.post_send = post_send;
        context->ops.poll_cq = poll_cq;
    }
    return context;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *address, size_t size, uint64_t iova,
                                unsigned access)
{
    counts[REGISTRATIONS]++;
    return VERB(ibv_reg_mr_iova2)(domain, address, size, iova, access);
}

struct ibv_mr *(ibv_reg_mr)(struct ibv_pd *domain, void *address, size_t size, int access)
{
    return ibv_reg_mr_iova2(domain, address, size, (uintptr_t)address, access);
}

/* A test's first call says what it is about. Its other calls are its own signals. */
static void note(const char *name, const void *bytes, size_t size)
{
    if (!operation && size >= LEAST_RUN) {
        operation = name;
        buffer = (uintptr_t)bytes;
        length = size;
        calls = 0;
        warm_up = atol(getenv("WARM_UP"));
    }
    if (operation != name || size != length)
        return;
    const unsigned char *content = bytes;
    if (content[0] != MARK && content[size - 1] != LAST_PUT)
        memset((void *)bytes, MARK, size);
    if (calls++ == warm_up)
        for (int which = 0; which < COUNTS; which++)
            counts[which] = 0;
}

#define NEXT(name) static __typeof__(&name) next; next = next ? next : dlsym(RTLD_NEXT, #name)

void *ucp_tag_send_nbx(void *to, const void *bytes, size_t size, uint64_t tag, const void *how)
{
    NEXT(ucp_tag_send_nbx);
    note("send", bytes, size);
    return next(to, bytes, size, tag, how);
}

void *ucp_tag_recv_nbx(void *worker, void *bytes, size_t size, uint64_t tag, uint64_t mask, const void *how)
{
    NEXT(ucp_tag_recv_nbx);
    note("receive", bytes, size);
    return next(worker, bytes, size, tag, mask, how);
}

void *ucp_put_nbx(void *to, const void *bytes, size_t size, uint64_t address, void *key, const void *how)
{
    NEXT(ucp_put_nbx);
    note("put", bytes, size);
    return next(to, bytes, size, address, key, how);
}

void *ucp_get_nbx(void *from, void *bytes, size_t size, uint64_t address, void *key, const void *how)
{
    NEXT(ucp_get_nbx);
    note("get", bytes, size);
    return next(from, bytes, size, address, key, how);
}

void *ucp_ep_close_nbx(void *endpoint, const void *how)
{
    NEXT(ucp_ep_close_nbx);
    if (operation && calls > warm_up) {
        dprintf(2, "counted %s %zu", operation, length);
        for (int which = 0; which < COUNTS; which++)
            dprintf(2, " %.4f", (double)counts[which] / (calls - warm_up));
        dprintf(2, "\n");
    }
    operation = NULL;
    return next(endpoint, how);
}
