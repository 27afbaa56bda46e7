/* The model's streams. Copies run only after their event has been asked about several times. */
#include "gpu.h"

enum { QUERIES_PER_EVENT = 3, RELAXED = 2 };

struct copy {
    struct copy *next;
    enum direction direction;
    uintptr_t to, from;
    size_t length;
    /* A pageable source, as it was at the call. */
    char *saved;
};

struct stream {
    struct context *context;
    uint64_t context_id, added, done, queries, recorded;
    unsigned flags;
    /* The copy that failed, counted from 1. */
    uint64_t failed;
    struct copy *first, *last;
};

struct event {
    struct context *context;
    /* It ends the copies after the first count, up to the second. */
    uint64_t context_id, since, after;
    struct stream *stream;
};

static int copies_until_failure, failure_code = ILLEGAL_ADDRESS;
static struct stream *captured;
static bool spoiled, kernel_runs;
static __thread int capture_mode;
static pthread_cond_t kernel_ended = PTHREAD_COND_INITIALIZER;

/* The result that a failed copy gives. */
EXPORT void double_fail_with(int code) {
    LOCKED;
    failure_code = code;
}

/* Starts or ends a kernel in a non-blocking stream of the application. As on AMD's GPUs, streams
 * of the same priority share its hardware queue. */
EXPORT void double_run_kernel(int runs) {
    LOCKED;
    kernel_runs = runs;
    pthread_cond_broadcast(&kernel_ended);
}

void gpu_await_kernel(void) {
    while (kernel_runs)
        gpu_wait(&kernel_ended);
}

int gpu_await_everything(struct context *context) {
    if (captured)
        return spoiled = true, CAPTURE_UNSUPPORTED;
    return gpu_await_kernel(), gpu_drain(context);
}

int gpu_begin_capture(struct stream *stream) {
    return captured || !stream ? INVALID_VALUE : (captured = stream, spoiled = false, OK);
}

int gpu_end_capture(void) { return captured = NULL, spoiled ? CAPTURE_INVALIDATED : OK; }

int gpu_exchange_capture_mode(int *mode) {
    int earlier = capture_mode;
    return *mode < 0 || *mode > RELAXED ? INVALID_VALUE : (capture_mode = *mode, *mode = earlier, OK);
}

int gpu_unsafe_call(void) {
    return captured && capture_mode != RELAXED ? (spoiled = true, CAPTURE_UNSUPPORTED) : OK;
}

int gpu_null_stream_state(void) { return captured && !(captured->flags & NON_BLOCKING) ? CAPTURE_IMPLICIT : OK; }

int gpu_use_null_stream(void) { return gpu_null_stream_state() ? (spoiled = true, CAPTURE_IMPLICIT) : OK; }

/* Makes the nth copy from now fail when it runs. */
EXPORT void double_fail_copy(int nth) {
    LOCKED;
    copies_until_failure = nth;
}

/* A real driver may crash on a handle that outlived its context. */
static void check_alive(struct context *context, uint64_t id) {
    if (context->id != id)
        gpu_die("a stream or event was used after its context ended");
}

/* Where the bytes are, or null if they are not wholly of the expected kind. */
static char *resolve(uintptr_t address, size_t length, bool on_device) {
    struct block *block = gpu_find(address);
    if (!block)
        return on_device ? NULL : (char *)address;
    for (struct block *last = block; last->closed || length > last->base + last->length - address;) {
        /* Only virtual memory goes on into its neighbour. */
        struct block *next = last->closed || last->kind != VIRTUAL ? NULL : gpu_find(last->base + last->length);
        if (!next || next->kind != VIRTUAL)
            return NULL;
        last = next;
    }
    if (block->kind != MANAGED && on_device == (block->kind >= PINNED))
        return NULL;
    return block->bytes + (address - block->base);
}

static void run_first(struct stream *stream) {
    struct copy *copy = stream->first;
    char *to = resolve(copy->to, copy->length, copy->direction != TO_HOST);
    char *from = copy->saved ?: resolve(copy->from, copy->length, copy->direction != FROM_HOST);
    stream->done++;
    if ((copies_until_failure && --copies_until_failure == 0) || !to || !from) {
        stream->failed = stream->done;
    } else {
        memcpy(to, from, copy->length);
        gpu_counters[copy->direction] += copy->length;
    }
    stream->first = copy->next;
    free(copy->saved);
    free(copy);
}

int gpu_synchronize(struct stream *stream) {
    check_alive(stream->context, stream->context_id);
    TRY(gpu_unsafe_call());
    uint64_t before = stream->done;
    while (stream->first)
        run_first(stream);
    return stream->failed > before ? failure_code : OK;
}

int gpu_copy(struct context *context, struct stream *stream, enum direction direction,
             uintptr_t to, uintptr_t from, size_t length) {
    if (!stream || stream->context != context)
        return INVALID_HANDLE;
    check_alive(context, stream->context_id);
    if (!resolve(to, length, direction != TO_HOST) || !resolve(from, length, direction != FROM_HOST))
        return INVALID_VALUE;
    struct copy *copy = malloc(sizeof *copy);
    *copy = (struct copy){NULL, direction, to, from, length, NULL};
    *(stream->first ? &stream->last->next : &stream->first) = copy;
    stream->last = copy;
    stream->added++;
    if (direction != ON_DEVICE && !gpu_find(direction == TO_HOST ? to : from)) {
        gpu_counters[PAGEABLE_BYTES] += length;
        if (direction == FROM_HOST)
            copy->saved = memcpy(malloc(length), (void *)from, length);
    }
    return OK;
}

static bool is_device(uintptr_t address) {
    struct block *block = gpu_find(address);
    return block && block->kind < PINNED;
}

enum direction gpu_direction(uintptr_t to, uintptr_t from) {
    return !is_device(to) ? TO_HOST : is_device(from) ? ON_DEVICE : FROM_HOST;
}

int gpu_drain(struct context *context) {
    while (context->null_stream && context->null_stream->first)
        run_first(context->null_stream);
    return OK;
}

int gpu_copy_in_order(struct context *context, uintptr_t to, uintptr_t from, size_t length, bool waits) {
    TRY(gpu_use_null_stream());
    if (!is_device(to) && !is_device(from))
        return gpu_drain(context), memmove((void *)to, (void *)from, length), OK;
    if (!context->null_stream) {
        gpu_create_stream(context, 0, &context->null_stream);
        gpu_counters[LIVE_OBJECTS]--;
    }
    TRY(gpu_copy(context, context->null_stream, gpu_direction(to, from), to, from, length));
    return waits ? gpu_drain(context) : OK;
}

int gpu_create_stream(struct context *context, unsigned flags, struct stream **stream) {
    *stream = malloc(sizeof **stream);
    **stream = (struct stream){.context = context, .context_id = context->id, .flags = flags};
    gpu_counters[LIVE_OBJECTS]++;
    return OK;
}

int gpu_destroy_stream(struct stream *stream) {
    check_alive(stream->context, stream->context_id);
    if (stream->first)
        gpu_die("a stream was destroyed while copies could touch memory");
    gpu_counters[LIVE_OBJECTS]--;
    free(stream);
    return OK;
}

int gpu_create_event(struct context *context, struct event **event) {
    *event = malloc(sizeof **event);
    **event = (struct event){.context = context, .context_id = context->id};
    gpu_counters[LIVE_OBJECTS]++;
    return OK;
}

int gpu_destroy_event(struct event *event) {
    check_alive(event->context, event->context_id);
    gpu_counters[LIVE_OBJECTS]--;
    free(event);
    return OK;
}

int gpu_record(struct event *event, struct stream *stream) {
    check_alive(event->context, event->context_id);
    if (!stream || event->context != stream->context)
        return INVALID_HANDLE;
    event->stream = stream;
    event->since = stream->recorded;
    event->after = stream->recorded = stream->added;
    gpu_counters[EVENTS]++;
    return OK;
}

int gpu_query(struct event *event) {
    check_alive(event->context, event->context_id);
    struct stream *stream = event->stream;
    if (!stream)
        return OK;
    TRY(gpu_unsafe_call());
    bool may_run = !kernel_runs || stream->flags & URGENT;
    if (stream->done < event->after && may_run && ++stream->queries % QUERIES_PER_EVENT == 0)
        while (stream->done < event->after)
            run_first(stream);
    if (stream->done < event->after)
        return NOT_READY;
    return event->since < stream->failed && stream->failed <= event->after ? failure_code : OK;
}
