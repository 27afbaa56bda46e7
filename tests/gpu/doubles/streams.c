/* The model's streams. A copy runs only after its event has been asked about several times. */
#include "gpu.h"

enum { QUERIES_PER_COPY = 3 };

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
    uint64_t context_id, added, done, queries;
    /* The copy that failed, counted from 1. */
    uint64_t failed;
    struct copy *first, *last;
};

struct event {
    struct context *context;
    uint64_t context_id, after;
    struct stream *stream;
};

static int copies_until_failure;

/* Makes the nth copy from now fail when it runs. */
EXPORT void double_fail_copy(int nth) {
    LOCKED;
    copies_until_failure = nth;
}

/* A real driver may crash on a handle that outlived its context. */
static void check_alive(struct context *context, uint64_t id) {
    if (context->id != id) {
        fputs("GPU double: a stream or event was used after its context ended\n", stderr);
        abort();
    }
}

/* Where the bytes are, or null if they are not wholly of the expected kind. */
static char *resolve(uintptr_t address, size_t length, bool on_device) {
    struct block *block = gpu_find(address);
    if (!block)
        return on_device ? NULL : (char *)address;
    if (length > block->base + block->length - address)
        return NULL;
    if (block->kind != MANAGED && on_device == (block->kind == PINNED))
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
    uint64_t before = stream->done;
    while (stream->first)
        run_first(stream);
    return stream->failed > before ? ILLEGAL_ADDRESS : OK;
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

int gpu_create_stream(struct context *context, struct stream **stream) {
    *stream = malloc(sizeof **stream);
    **stream = (struct stream){.context = context, .context_id = context->id};
    gpu_counters[LIVE_OBJECTS]++;
    return OK;
}

int gpu_destroy_stream(struct stream *stream) {
    check_alive(stream->context, stream->context_id);
    if (stream->first) {
        fputs("GPU double: a stream was destroyed while copies could touch memory\n", stderr);
        abort();
    }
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
    event->after = stream->added;
    return OK;
}

int gpu_query(struct event *event) {
    check_alive(event->context, event->context_id);
    struct stream *stream = event->stream;
    if (!stream)
        return OK;
    if (stream->done < event->after && ++stream->queries % QUERIES_PER_COPY == 0)
        run_first(stream);
    if (stream->done < event->after)
        return NOT_READY;
    return stream->failed && stream->failed == event->after ? ILLEGAL_ADDRESS : OK;
}
