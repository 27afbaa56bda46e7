/* ucp CPU CPU PROCESSES: the jobs of driver.h through the UCP API, on whichever libucp is found.
 *
 * With more than two processes, all first talk to all, and the others then stay connected and idle.
 */
#include "driver.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <ucp/api/ucp.h>

#define TAG 7
#define SETTLE_SECONDS 1.0

/* What the processes tell each other before they can use UCP. */
static struct board {
    atomic_int arrivals;
    atomic_long kib_gained;
    char addresses[][16384];
} *board;

static int processes;
static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h peer;
static const ucp_request_param_t plain;

static struct requests {
    size_t count;
    void *pending[MAX_WINDOW];
} sends, receives;

#define MUST(call) must(call, #call)
static inline void must(ucs_status_t status, const char *call)
{
    if (status != UCS_OK)
        errx(1, "%s: status %d", call, status);
}

static inline void finish(void *request)
{
    if (UCS_PTR_IS_ERR(request))
        MUST(UCS_PTR_STATUS(request));
    if (request == NULL)
        return;
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
        ucp_worker_progress(worker);
    MUST(status);
    ucp_request_free(request);
}

static inline void keep(struct requests *requests, void *request)
{
    if (request != NULL)
        requests->pending[requests->count++] = request;
}

static inline void finish_all(struct requests *requests)
{
    for (size_t index = 0; index < requests->count; index++)
        finish(requests->pending[index]);
    requests->count = 0;
}

static inline void post_send(const void *data, size_t size)
{
    keep(&sends, ucp_tag_send_nbx(peer, data, size, TAG, &plain));
}

static inline void post_receive(void *data, size_t size)
{
    keep(&receives, ucp_tag_recv_nbx(worker, data, size, TAG, UINT64_MAX, &plain));
}

static inline void wait_sends(void)
{
    finish_all(&sends);
}

static inline void wait_receives(void)
{
    finish_all(&receives);
}

/* The follower's memory. It is kept between the runs of a job, so that warming up maps its pages. */
static struct {
    enum test test;
    size_t size;
    ucp_mem_h memory;
    ucp_rkey_h key;
    struct {
        unsigned char *start;
        char key[4096];
    } shared;
} target;

static bool is_batch(const struct job *job)
{
    return job->test == PUT_BATCH || job->test == GET_BATCH;
}

static void open_target(const struct job *job)
{
    if (target.test == job->test && target.size == job->size)
        return;
    target.test = job->test;
    target.size = job->size;
    if (rank == 0) {
        if (target.key)
            ucp_rkey_destroy(target.key);
        meet();
        post_receive(&target.shared, sizeof target.shared);
        wait_receives();
        MUST(ucp_ep_rkey_unpack(peer, target.shared.key, &target.key));
        return;
    }
    meet();
    if (target.memory)
        MUST(ucp_mem_unmap(context, target.memory));
    bool registered = job->test == PUT_REGISTERED || is_batch(job);
    ucp_mem_map_params_t mapping = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = registered ? incoming : NULL,
        .length = is_batch(job) ? BATCH * job->size : job->size,
        .flags = registered ? 0 : UCP_MEM_MAP_ALLOCATE,
    };
    ucp_mem_attr_t mapped = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    void *key;
    size_t length;
    MUST(ucp_mem_map(context, &mapping, &target.memory));
    MUST(ucp_mem_query(target.memory, &mapped));
    MUST(ucp_rkey_pack(context, target.memory, &key, &length));
    if (length > sizeof target.shared.key)
        errx(1, "a key of %zu bytes", length);
    target.shared.start = mapped.address;
    memcpy(target.shared.key, key, length);
    ucp_rkey_buffer_release(key);
    post_send(&target.shared, sizeof target.shared);
    wait_sends();
}

static void fetch_adds(uint64_t count, uint64_t address)
{
    uint64_t one = 1, found = 0;
    const ucp_request_param_t fetching = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
        .datatype = ucp_dt_make_contig(sizeof one),
        .reply_buffer = &found,
    };
    for (uint64_t left = count; left > 0; left--)
        finish(ucp_atomic_op_nbx(peer, UCP_ATOMIC_OP_ADD, &one, 1, address, target.key, &fetching));
    if (found != count - 1)
        errx(1, "wrong result of a fetch-add");
}

static double connections(uint64_t count);

static double batches(const struct job *job)
{
    static void *requests[BATCH];
    const size_t size = job->size;
    const bool puts = job->test == PUT_BATCH;
    unsigned char *own = puts ? outgoing : incoming;
    memset(outgoing, FILL, BATCH * size);
    memset(incoming, rank == 1 && !puts ? FILL : 0, BATCH * size);
    meet();
    double start = now();
    for (uint64_t left = job->batches; rank == 0 && left > 0; left--) {
        for (size_t slot = 0; slot < BATCH; slot++) {
            uint64_t address = (uintptr_t)target.shared.start + slot * size;
            requests[slot] = puts ? ucp_put_nbx(peer, own + slot * size, size, address, target.key, &plain)
                                  : ucp_get_nbx(peer, own + slot * size, size, address, target.key, &plain);
        }
        finish(ucp_ep_flush_nbx(peer, &plain));
        for (size_t slot = 0; slot < BATCH; slot++)
            finish(requests[slot]);
    }
    double seconds = now() - start;
    meet();
    if (rank == puts)
        check(incoming, BATCH * size, FILL);
    return seconds;
}

static double own_test(const struct job *job)
{
    if (job->test == CONNECT)
        return connections(job->batches);
    const size_t size = job->size, count = window(job);
    if (job->test > GET_BATCH || (is_batch(job) && size > MAX_SIZE / BATCH))
        errx(1, "no test %s of %zu bytes over UCP", test_names[job->test], size);
    open_target(job);
    if (is_batch(job))
        return batches(job);
    const uint64_t address = (uintptr_t)target.shared.start;
    if (rank == 1)
        memset(target.shared.start, job->test == GET ? FILL : 0, size);
    meet();
    double start = now();
    if (rank == 1) {
        /* It serves the leader's operations while it waits in the meeting below. */
    } else if (job->test == FETCH_ADD) {
        fetch_adds(job->batches, address);
    } else if (job->test == GET) {
        for (uint64_t left = job->batches; left > 0; left--)
            finish(ucp_get_nbx(peer, incoming, size, address, target.key, &plain));
    } else {
        for (uint64_t left = job->batches; left > 0; left--) {
            for (size_t slot = 0; slot < count; slot++)
                keep(&sends, ucp_put_nbx(peer, outgoing, size, address, target.key, &plain));
            wait_sends();
            finish(ucp_ep_flush_nbx(peer, &plain));
        }
    }
    double seconds = now() - start;
    meet();
    if (rank == 1 && (job->test == PUT || job->test == PUT_REGISTERED))
        check(target.shared.start, size, FILL);
    return seconds;
}

/* Waits for every process. A crowd shares the CPUs, so its members sleep between polls. */
static void barrier(void)
{
    static int expected;
    expected += processes;
    for (board->arrivals++; board->arrivals < expected;) {
        ucp_worker_progress(worker);
        if (processes > 2)
            usleep(5000);
    }
}

static ucp_ep_h connect_to(int other)
{
    ucp_ep_h endpoint;
    const ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
        .address = (ucp_address_t *)board->addresses[other],
    };
    MUST(ucp_ep_create(worker, &params, &endpoint));
    return endpoint;
}

/* Times how long new workers take to reach the follower, which answers while it waits to meet. */
static double connections(uint64_t count)
{
    const ucp_worker_params_t defaults = {0};
    const ucp_worker_h lasting = worker;
    double seconds = 0;
    for (; rank == 0 && count > 0; count--) {
        MUST(ucp_worker_create(context, &defaults, &worker));
        double start = now();
        finish(ucp_ep_flush_nbx(connect_to(1), &plain));
        seconds += now() - start;
        ucp_worker_destroy(worker);
    }
    worker = lasting;
    return seconds;
}

static long kib_in(const char *path, const char *format)
{
    char line[256];
    long kib = -1;
    FILE *file = fopen(path, "r");
    while (file && fgets(line, sizeof line, file) && sscanf(line, format, &kib) != 1)
        ;
    if (kib < 0)
        err(1, "%s", path);
    fclose(file);
    return kib;
}

/* This process's share of the pages that it maps, and its page tables. */
static long kib_used(void)
{
    return kib_in("/proc/self/smaps_rollup", "Pss: %ld") + kib_in("/proc/self/status", "VmPTE: %ld");
}

static void finish_politely(void *request)
{
    while (UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS)
        if (!ucp_worker_progress(worker))
            sched_yield();
    finish(request);
}

/* Sends a small and a large message between all pairs. Returns the bytes that each pair keeps. */
static double all_to_all(void)
{
    static unsigned char sent[65536], received[sizeof sent];
    memset(sent, rank, sizeof sent);
    memset(received, 0xff, sizeof received);
    barrier();
    long before = kib_used();
    barrier();
    for (int step = 1; step < processes; step++) {
        int to = (rank + step) % processes, from = (rank + processes - step) % processes;
        ucp_ep_h endpoint = connect_to(to);
        if (to == 1 - rank)
            peer = endpoint;
        for (size_t size = 8; size <= sizeof sent; size *= sizeof sent / 8) {
            void *receive = ucp_tag_recv_nbx(worker, received, size, TAG + step, UINT64_MAX, &plain);
            finish_politely(ucp_tag_send_nbx(endpoint, sent, size, TAG + step, &plain));
            finish_politely(receive);
            check(received, size, from);
        }
    }
    barrier();
    for (double start = now(); now() < start + SETTLE_SECONDS; usleep(20000))
        for (int poll = 0; poll < 1000; poll++)
            ucp_worker_progress(worker);
    barrier();
    board->kib_gained += kib_used() - before;
    barrier();
    return board->kib_gained * 1024.0 / (processes * (processes - 1) / 2);
}

static void start_worker(void)
{
    const ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES,
        .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO64,
    };
    const ucp_worker_params_t single = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
        .thread_mode = UCS_THREAD_MODE_SINGLE,
    };
    ucp_address_t *address;
    size_t length;
    MUST(ucp_init(&params, NULL, &context));
    MUST(ucp_worker_create(context, &single, &worker));
    MUST(ucp_worker_get_address(worker, &address, &length));
    if (length > sizeof board->addresses[0])
        errx(1, "an address of %zu bytes", length);
    memcpy(board->addresses[rank], address, length);
    ucp_worker_release_address(worker, address);
}

int main(int count, char **arguments)
{
    if (count != 4 || (processes = atoi(arguments[3])) < 2)
        errx(2, "usage: ucp CPU CPU PROCESSES");
    int orders[2], ending[2];
    if (pipe(orders) || pipe(ending))
        err(1, "pipe");
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    board = map(sizeof *board + processes * sizeof board->addresses[0], MAP_SHARED);

    multiply(processes);
    if (rank > 0) {
        close(orders[1]);
        close(ending[1]);
    }
    if (rank < 2)
        pin(arguments[1 + rank]);
    const char *network = getenv("BENCH_FOLLOWER_NETWORK");
    if (rank == 1 && network && setns(open(network, O_RDONLY), CLONE_NEWNET))
        err(1, "%s", network);
    start_worker();
    barrier();
    double bytes_per_pair = 0;
    if (processes > 2)
        bytes_per_pair = all_to_all();
    else
        peer = connect_to(1 - rank);
    if (rank < 2)
        serve(orders[1 - rank], library_of("ucp_init_version"), bytes_per_pair);

    alarm(0);
    /* libfabric's shm provider leaves its files behind otherwise. */
    if (getenv("BENCH_CLOSE"))
        ucp_worker_destroy(worker);
    close(rank == 0 ? ending[1] : orders[0]);
    char none;
    if (read(ending[0], &none, 1) < 0)
        err(1, "read");
    while (wait(NULL) > 0)
        ;
    /* Closing in order is not measured, and a library would complain of peers that left first. */
    _exit(0);
}
