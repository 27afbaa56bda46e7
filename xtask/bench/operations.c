/* The CPU time of one operation, on whichever libucp is found. Two workers share one thread, so a
 * figure is the work of both ends and no waiting. UCX_TLS is `posix` unless it is set.
 *
 *   operations [ROW-PATTERN] [SIZE] [single|multi]    a line for each row: its name and nanoseconds
 *   operations count ROW N [SIZE] [single|multi]      does N of one row, for counting instructions
 *   operations library                                the file that libucp came from
 *
 * The pattern is an extended regular expression. `multi` makes the workers thread-safe.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <regex.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define BATCHES 20
#define BATCH_SECONDS 1e-3
#define WARM_UP 2000
#define LIMIT_SECONDS 300
#define MAX_SIZE (1 << 20)
#define TAG 7
#define ALWAYS_INLINE static inline __attribute__((always_inline))

enum handler { PLAIN, WITH_HEADER, WITH_REPLY };

/* The origin starts each operation, and the target receives it or owns the memory. */
static struct pair {
    ucp_worker_h origin, target;
    ucp_ep_h forward, backward;
    ucp_rkey_h key;
} pair;

static size_t size = 8;
static _Alignas(4096) unsigned char outgoing[MAX_SIZE], incoming[MAX_SIZE];
/* The target's registered memory. */
static _Alignas(4096) struct {
    unsigned char bytes[MAX_SIZE];
    uint64_t sum;
    uint32_t word;
} exposed;
/* Counts operations, so that no two neighbours carry the same data. */
static uint64_t serial;
/* The callbacks that the current operation still waits for. */
static int awaited;
static const ucp_request_param_t plain;

#define MUST(call) must(call, #call)
ALWAYS_INLINE void must(ucs_status_t status, const char *call)
{
    if (status != UCS_OK)
        errx(1, "%s: status %d", call, status);
}

ALWAYS_INLINE void expect(bool holds)
{
    if (!holds)
        errx(1, "wrong data in operation %llu", (unsigned long long)serial);
}

/* Each operation changes both ends of its payload. The rest is compared after each batch. */
ALWAYS_INLINE void stamp(unsigned char *bytes)
{
    bytes[0] = bytes[size - 1] = (unsigned char)++serial;
}

ALWAYS_INLINE void check_stamp(const unsigned char *bytes)
{
    expect(bytes[0] == (unsigned char)serial && bytes[size - 1] == (unsigned char)serial);
}

/* A message needs only the target, unless it is long. */
ALWAYS_INLINE void progress_one_way(void)
{
    if (ucp_worker_progress(pair.target) == 0)
        ucp_worker_progress(pair.origin);
}

ALWAYS_INLINE void progress_round_trip(void)
{
    ucp_worker_progress(pair.target);
    ucp_worker_progress(pair.origin);
}

ALWAYS_INLINE void finish(void *request, void (*progress)(void))
{
    if (request == NULL)
        return;
    if (UCS_PTR_IS_ERR(request))
        MUST(UCS_PTR_STATUS(request));
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
        progress();
    MUST(status);
    ucp_request_free(request);
}

ALWAYS_INLINE void progress_origin_first(void)
{
    if (ucp_worker_progress(pair.origin) == 0)
        ucp_worker_progress(pair.target);
}

ALWAYS_INLINE void finish_message(void *receive, void *send)
{
    finish(receive, progress_one_way);
    finish(send, progress_origin_first);
    check_stamp(incoming);
}

ALWAYS_INLINE void *receive_tag(const ucp_request_param_t *param)
{
    return ucp_tag_recv_nbx(pair.target, incoming, size, TAG, UINT64_MAX, param);
}

ALWAYS_INLINE void *send_tag(const ucp_request_param_t *param)
{
    stamp(outgoing);
    return ucp_tag_send_nbx(pair.forward, outgoing, size, TAG, param);
}

ALWAYS_INLINE void tag_posted(void)
{
    void *receive = receive_tag(&plain);
    finish_message(receive, send_tag(&plain));
}

ALWAYS_INLINE void tag_unexpected(void)
{
    void *send = send_tag(&plain);
    ucp_worker_progress(pair.target);
    finish_message(receive_tag(&plain), send);
}

ALWAYS_INLINE void tag_probe(void)
{
    void *send = send_tag(&plain);
    ucp_tag_recv_info_t info;
    ucp_tag_message_h message;
    do
        progress_one_way();
    while (!(message = ucp_tag_probe_nb(pair.target, TAG, UINT64_MAX, 1, &info)));
    expect(info.length == size);
    finish_message(ucp_tag_msg_recv_nbx(pair.target, incoming, size, message, &plain), send);
}

ALWAYS_INLINE void tag_sync(void)
{
    void *receive = receive_tag(&plain);
    stamp(outgoing);
    finish_message(receive, ucp_tag_send_sync_nbx(pair.forward, outgoing, size, TAG, &plain));
}

ALWAYS_INLINE void tag_iov(void)
{
    static const ucp_request_param_t gathered = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE,
        .datatype = UCP_DATATYPE_IOV,
    };
    ucp_dt_iov_t parts[] = {{outgoing, size / 2}, {outgoing + size / 2, size - size / 2}};
    void *receive = receive_tag(&plain);
    stamp(outgoing);
    finish_message(receive, ucp_tag_send_nbx(pair.forward, parts, 2, TAG, &gathered));
}

static void on_done(void *request, ucs_status_t status, void *counter)
{
    MUST(status);
    --*(int *)counter;
    ucp_request_free(request);
}

static void on_tag(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *counter)
{
    expect(info->length == size && info->sender_tag == TAG);
    on_done(request, status, counter);
}

ALWAYS_INLINE void await_callback(void *request)
{
    if (UCS_PTR_IS_ERR(request))
        MUST(UCS_PTR_STATUS(request));
    awaited += request != NULL;
}

#define CALLBACK(member, function)                                                \
    {                                                                             \
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA, \
        .cb.member = function, .user_data = &awaited,                             \
    }

ALWAYS_INLINE void tag_callbacks(void)
{
    static const ucp_request_param_t receiving = CALLBACK(recv, on_tag);
    static const ucp_request_param_t sending = CALLBACK(send, on_done);
    await_callback(receive_tag(&receiving));
    await_callback(send_tag(&sending));
    while (awaited > 0)
        progress_one_way();
    check_stamp(incoming);
}

static void on_fetched(void *request, ucs_status_t status, size_t length, void *counter)
{
    expect(length == size);
    on_done(request, status, counter);
}

static ucs_status_t on_active(void *handler, const void *header, size_t header_length, void *data,
                              size_t length, const ucp_am_recv_param_t *param)
{
    static const ucp_request_param_t fetching = CALLBACK(recv_am, on_fetched);
    expect(length == size);
    if ((uintptr_t)handler == WITH_HEADER)
        expect(header_length == sizeof serial && memcmp(header, &serial, sizeof serial) == 0);
    if ((uintptr_t)handler == WITH_REPLY)
        expect(param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP && param->reply_ep != NULL);
    awaited--;
    if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
        await_callback(ucp_am_recv_data_nbx(pair.target, data, incoming, size, &fetching));
        return UCS_INPROGRESS;
    }
    memcpy(incoming, data, length);
    return UCS_OK;
}

ALWAYS_INLINE void active(enum handler handler, size_t header_length, const ucp_request_param_t *param)
{
    stamp(outgoing);
    awaited = 1;
    void *send = ucp_am_send_nbx(pair.forward, handler, &serial, header_length, outgoing, size, param);
    if (UCS_PTR_IS_ERR(send))
        MUST(UCS_PTR_STATUS(send));
    while (awaited > 0)
        progress_one_way();
    finish_message(NULL, send);
}

ALWAYS_INLINE void am(void)
{
    active(PLAIN, 0, &plain);
}

ALWAYS_INLINE void am_header(void)
{
    active(WITH_HEADER, sizeof serial, &plain);
}

ALWAYS_INLINE void am_reply(void)
{
    static const ucp_request_param_t replying = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
        .flags = UCP_AM_SEND_FLAG_REPLY,
    };
    active(WITH_REPLY, 0, &replying);
}

ALWAYS_INLINE void stream(void)
{
    static const ucp_request_param_t whole = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
        .flags = UCP_STREAM_RECV_FLAG_WAITALL,
    };
    size_t length;
    void *receive = ucp_stream_recv_nbx(pair.backward, incoming, size, &length, &whole);
    stamp(outgoing);
    finish_message(receive, ucp_stream_send_nbx(pair.forward, outgoing, size, &plain));
}

ALWAYS_INLINE void put_flush(void)
{
    stamp(outgoing);
    void *put = ucp_put_nbx(pair.forward, outgoing, size, (uintptr_t)exposed.bytes, pair.key, &plain);
    finish(ucp_ep_flush_nbx(pair.forward, &plain), progress_round_trip);
    finish(put, progress_round_trip);
    check_stamp(exposed.bytes);
}

ALWAYS_INLINE void get(void)
{
    stamp(exposed.bytes);
    finish(ucp_get_nbx(pair.forward, incoming, size, (uintptr_t)exposed.bytes, pair.key, &plain),
           progress_round_trip);
    check_stamp(incoming);
}

ALWAYS_INLINE void atomic(ucp_atomic_op_t op, void *word, size_t width, void *operand, void *found)
{
    const ucp_request_param_t fetching = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
        .datatype = ucp_dt_make_contig(width),
        .reply_buffer = found,
    };
    finish(ucp_atomic_op_nbx(pair.forward, op, operand, 1, (uintptr_t)word, pair.key, &fetching),
           progress_round_trip);
}

ALWAYS_INLINE void swap32(void)
{
    uint32_t before = exposed.word, value = ++serial, found = value;
    atomic(UCP_ATOMIC_OP_SWAP, &exposed.word, sizeof value, &value, &found);
    expect(found == before && exposed.word == (uint32_t)serial);
}

ALWAYS_INLINE void fetch_add64(void)
{
    uint64_t before = exposed.sum, value = ++serial, found = ~before;
    atomic(UCP_ATOMIC_OP_ADD, &exposed.sum, sizeof value, &value, &found);
    expect(found == before && exposed.sum == before + serial);
}

/* A loop for each row, so that the program adds no indirect call to an operation. */
#define LOOP(operation)                            \
    static void repeat_##operation(uint64_t count) \
    {                                              \
        while (count-- > 0)                        \
            operation();                           \
    }
LOOP(tag_posted) LOOP(tag_unexpected) LOOP(tag_probe) LOOP(tag_sync) LOOP(tag_iov)
LOOP(tag_callbacks) LOOP(am) LOOP(am_header) LOOP(am_reply) LOOP(stream)
LOOP(put_flush) LOOP(get) LOOP(swap32) LOOP(fetch_add64)

static const struct row {
    const char *name;
    void (*repeat)(uint64_t count);
    /* Where its payload starts and ends. An atomic has none. */
    unsigned char *from, *to;
    bool thread_safe;
} rows[] = {
    {"tag-posted", repeat_tag_posted, outgoing, incoming, false},
    {"tag-thread-safe", repeat_tag_posted, outgoing, incoming, true},
    {"tag-unexpected", repeat_tag_unexpected, outgoing, incoming, false},
    {"tag-probe", repeat_tag_probe, outgoing, incoming, false},
    {"tag-sync", repeat_tag_sync, outgoing, incoming, false},
    {"tag-iov", repeat_tag_iov, outgoing, incoming, false},
    {"tag-callbacks", repeat_tag_callbacks, outgoing, incoming, false},
    {"am", repeat_am, outgoing, incoming, false},
    {"am-header", repeat_am_header, outgoing, incoming, false},
    {"am-reply", repeat_am_reply, outgoing, incoming, false},
    {"stream", repeat_stream, outgoing, incoming, false},
    {"put-flush", repeat_put_flush, outgoing, exposed.bytes, false},
    {"get", repeat_get, exposed.bytes, incoming, false},
    {"swap32", repeat_swap32, NULL, NULL, false},
    {"fetch-add64", repeat_fetch_add64, NULL, NULL, false},
};
#define EACH_ROW(row) for (const struct row *row = rows; row < rows + sizeof rows / sizeof *rows; row++)

static ucp_worker_h new_worker(bool thread_safe, ucp_context_h *context)
{
    const ucp_params_t features = {
        .field_mask = UCP_PARAM_FIELD_FEATURES,
        .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM | UCP_FEATURE_RMA |
                    UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64,
    };
    const ucp_worker_params_t mode = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
        .thread_mode = thread_safe ? UCS_THREAD_MODE_MULTI : UCS_THREAD_MODE_SINGLE,
    };
    ucp_worker_attr_t granted = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE};
    ucp_worker_h worker;
    MUST(ucp_init(&features, NULL, context));
    MUST(ucp_worker_create(*context, &mode, &worker));
    MUST(ucp_worker_query(worker, &granted));
    if (thread_safe && granted.thread_mode != UCS_THREAD_MODE_MULTI)
        errx(1, "this libucp was built without thread-safe workers");
    return worker;
}

static ucp_ep_h new_endpoint(ucp_worker_h from, ucp_worker_h to)
{
    ucp_address_t *address;
    size_t length;
    ucp_ep_h endpoint;
    MUST(ucp_worker_get_address(to, &address, &length));
    const ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    MUST(ucp_ep_create(from, &peer, &endpoint));
    ucp_worker_release_address(to, address);
    return endpoint;
}

static void connect_pair(bool thread_safe)
{
    ucp_context_h context;
    pair.origin = new_worker(thread_safe, &context);
    pair.target = new_worker(thread_safe, &context);
    pair.forward = new_endpoint(pair.origin, pair.target);
    pair.backward = new_endpoint(pair.target, pair.origin);
    for (uintptr_t id = PLAIN; id <= WITH_REPLY; id++) {
        const ucp_am_handler_param_t handler = {
            .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                          UCP_AM_HANDLER_PARAM_FIELD_ARG,
            .id = id,
            .cb = on_active,
            .arg = (void *)id,
        };
        MUST(ucp_worker_set_am_recv_handler(pair.target, &handler));
    }
    const ucp_mem_map_params_t mapping = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = &exposed,
        .length = sizeof exposed,
    };
    ucp_mem_h memory;
    void *key;
    size_t length;
    MUST(ucp_mem_map(context, &mapping, &memory));
    MUST(ucp_rkey_pack(context, memory, &key, &length));
    MUST(ucp_ep_rkey_unpack(pair.forward, key, &pair.key));
    ucp_rkey_buffer_release(key);
    finish(ucp_ep_flush_nbx(pair.forward, &plain), progress_round_trip);
    finish(ucp_ep_flush_nbx(pair.backward, &plain), progress_round_trip);
}

/* Makes `pair` a connected pair of that kind. */
static void choose_pair(bool thread_safe)
{
    static struct pair made[2];
    if (made[thread_safe].origin == NULL) {
        connect_pair(thread_safe);
        made[thread_safe] = pair;
    }
    pair = made[thread_safe];
}

/* That of the whole process, so that work done on a library's own thread counts too. */
static double cpu_seconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Does `count` operations on fresh data, and gives the seconds of one. */
static double batch(const struct row *row, uint64_t count)
{
    static unsigned char salt;
    salt++;
    for (size_t index = 0; row->from && index < size; index++)
        row->to[index] = ~(row->from[index] = index % 251 + salt);
    double start = cpu_seconds();
    row->repeat(count);
    double seconds = cpu_seconds() - start;
    expect(count == 0 || !row->from || memcmp(row->from, row->to, size) == 0);
    return seconds / count;
}

static double best_seconds(const struct row *row)
{
    double best = batch(row, 100);
    uint64_t count = BATCH_SECONDS / best + 20;
    best = batch(row, count);
    for (int done = 1; done < BATCHES; done++) {
        double seconds = batch(row, count);
        best = seconds < best ? seconds : best;
    }
    return best;
}

static void prepare(const struct row *row, bool thread_safe)
{
    alarm(LIMIT_SECONDS);
    choose_pair(thread_safe || row->thread_safe);
    batch(row, WARM_UP);
}

static uint64_t number(const char *text, const char *what, uint64_t least, uint64_t most)
{
    char *end;
    uint64_t value = strtoull(text, &end, 10);
    if (end == text || *end || value < least || value > most)
        errx(2, "%s is \"%s\"; expected a number from %llu to %llu", what, text,
             (unsigned long long)least, (unsigned long long)most);
    return value;
}

/* Reads "[SIZE] [single|multi]", and says whether the workers are thread-safe. */
static bool read_options(char **words)
{
    bool thread_safe = false;
    for (; *words; words++) {
        if (strcmp(*words, "single") == 0 || strcmp(*words, "multi") == 0)
            thread_safe = **words == 'm';
        else
            size = number(*words, "the size", 1, MAX_SIZE);
    }
    return thread_safe;
}

static _Noreturn void no_such_row(const char *name)
{
    fprintf(stderr, "no row matches \"%s\"; the rows are:", name);
    EACH_ROW(row)
        fprintf(stderr, " %s", row->name);
    fputc('\n', stderr);
    exit(2);
}

static void count_row(const char *name, uint64_t count, bool thread_safe)
{
    EACH_ROW(row) {
        if (strcmp(row->name, name) == 0) {
            prepare(row, thread_safe);
            batch(row, count);
            return;
        }
    }
    no_such_row(name);
}

static void time_rows(const char *pattern, bool thread_safe)
{
    regex_t wanted;
    bool found = false;
    if (regcomp(&wanted, pattern, REG_EXTENDED | REG_NOSUB) != 0)
        errx(2, "\"%s\" is not a regular expression", pattern);
    EACH_ROW(row) {
        if (regexec(&wanted, row->name, 0, NULL, 0) == 0) {
            prepare(row, thread_safe);
            printf("%-16s %9.1f ns\n", row->name, best_seconds(row) * 1e9);
            fflush(stdout);
            found = true;
        }
    }
    if (!found)
        no_such_row(pattern);
}

int main(int argc, char **argv)
{
    const char *first = argc > 1 ? argv[1] : ".";
    Dl_info library;
    setenv("UCX_TLS", "posix", 0);
    if (strcmp(first, "library") == 0 && dladdr(dlsym(RTLD_NEXT, "ucp_worker_progress"), &library))
        puts(library.dli_fname);
    else if (strcmp(first, "count") != 0)
        time_rows(first, argc > 2 && read_options(argv + 2));
    else if (argc >= 4)
        count_row(argv[2], number(argv[3], "the count", 0, UINT32_MAX), read_options(argv + 4));
    else
        errx(2, "usage: operations count ROW N [SIZE] [single|multi]");
    return 0;
}
