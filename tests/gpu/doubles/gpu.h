/* A strict model of a GPU, shared by the doubles of libcuda and libamdhip64.
 *
 * Device memory faults when the CPU touches it. Copies run late, and a freed address is the next
 * one allocated. Handles work between processes and never within one. A GPU has 80 GiB, which cost
 * nothing until they are written, and freed memory returns to it only when its last holder lets go.
 *
 * POLYRAIL_TEST_GPUS sets the number of GPUs (3), and POLYRAIL_TEST_GPU_VERSION the driver's version.
 */
#pragma once
#define _GNU_SOURCE
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))

/* Both vendors use these numbers. */
enum {
    OK = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    ALREADY_MAPPED = 208,
    PEER_ACCESS_UNSUPPORTED = 217,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    CONTEXT_IS_DESTROYED = 709,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_IMPLICIT = 906,
};

/* FOREIGN is a GPU's memory from beneath the runtime, and HOST is pinned by the driver's allocator. */
enum kind { DEVICE, POOLED, VIRTUAL, FOREIGN, IMPORTED, MANAGED, PINNED, HOST, RESERVED };
enum direction { TO_HOST, FROM_HOST, ON_DEVICE };

struct context {
    int device;
    /* 0 once it is destroyed. */
    uint64_t id;
    unsigned flags;
    /* Where synchronous copies wait that have returned early. */
    struct stream *null_stream;
};

typedef struct {
    int32_t pid, file, device, spare;
    uint64_t inode, length;
    /* HSA's handle ends here. */
    uint64_t base, pool, unused[2];
} ipc_handle;

struct block {
    struct block *next;
    enum kind kind;
    uintptr_t base;
    size_t length;
    /* Where the bytes really are. */
    char *bytes;
    int file, device, opens;
    uint64_t id;
    /* Mappings and imported pools start with no access. */
    bool synchronous, closed;
    struct context *context;
    /* Its pool or physical allocation, or HSA's user data. */
    void *parent;
    ipc_handle origin;
};

struct stream;
struct event;

/* Holds the model's one lock until the end of the scope. */
#define LOCKED __attribute__((cleanup(gpu_unlock))) int locked = gpu_lock()
int gpu_lock(void);
void gpu_unlock(int *locked);

#define TRY(call)                                                                                  \
    do {                                                                                           \
        int failure = (call);                                                                      \
        if (failure)                                                                               \
            return failure;                                                                        \
    } while (0)

/* For what a real driver leaves undefined. */
_Noreturn void gpu_die(const char *why);
int gpu_setting(const char *name, int otherwise);
int gpu_count(void);
int gpu_check_device(int device);
int gpu_name(char *name, int length, int device);
int gpu_bus_id(char *bus, int length, int device);
/* GPUs 0 and 1 share a dedicated link, 0 and 2 reach each other by PCI, and no others do. */
bool gpu_has_access(int device, int peer);
bool gpu_has_link(int device, int peer);
const char *gpu_error_text(int error);

void gpu_start_context(struct context *context, int device);
void gpu_end_context(struct context *context);

struct block *gpu_find(uintptr_t address);
struct block *gpu_reservation(uintptr_t address);
uint64_t gpu_new_id(void);
size_t gpu_free_bytes(void);
/* Physical memory is a file. */
int gpu_create_memory(size_t length, int *file);
void gpu_free_memory(int file, size_t length);
int gpu_reserve(size_t length, uintptr_t *address);
int gpu_unreserve(uintptr_t address, size_t length);
/* Adds a block. Its bytes are those of `file`, or with none those at `base`. */
struct block *gpu_add(int device, enum kind kind, uintptr_t base, size_t length, int file);
void gpu_discard(struct block *block);
int gpu_name_file(ipc_handle *handle, int file, size_t length, int device);
int gpu_open_file(ipc_handle handle, int *file);
int gpu_allocate(struct context *context, enum kind kind, size_t length, uintptr_t *address);
int gpu_pin(struct context *context, uintptr_t address, size_t length);
/* Frees, unpins or unmaps a block whose kind is in the mask. */
int gpu_release(uintptr_t address, unsigned kinds);
int gpu_export(ipc_handle *handle, uintptr_t address, enum kind kind);
/* With `exclusive`, the mapping of an earlier allocation at that address must be closed first. */
int gpu_import(struct context *context, ipc_handle handle, bool exclusive, uintptr_t *address);
int gpu_dmabuf(int *file, uintptr_t address, size_t length);

enum { NON_BLOCKING = 1, URGENT = 2 };
int gpu_create_stream(struct context *context, unsigned flags, struct stream **stream);
int gpu_destroy_stream(struct stream *stream);
int gpu_create_event(struct context *context, struct event **event);
int gpu_destroy_event(struct event *event);
int gpu_copy(struct context *context, struct stream *stream, enum direction direction,
             uintptr_t to, uintptr_t from, size_t length);
int gpu_record(struct event *event, struct stream *stream);
int gpu_query(struct event *event);
int gpu_synchronize(struct stream *stream);
enum direction gpu_direction(uintptr_t to, uintptr_t from);
/* A copy on the null stream, which has run on return only if it `waits`. */
int gpu_copy_in_order(struct context *context, uintptr_t to, uintptr_t from, size_t length, bool waits);
int gpu_drain(struct context *context);
/* Fails, and spoils the capture, while the null stream would depend on a stream being captured. */
int gpu_use_null_stream(void);
int gpu_null_stream_state(void);
int gpu_begin_capture(struct stream *stream);
int gpu_end_capture(void);
int gpu_exchange_capture_mode(int *mode);
/* For calls that only a thread in the relaxed mode may make during a capture. */
int gpu_unsafe_call(void);
/* Waits for the kernel that `double_run_kernel` began. */
void gpu_await_kernel(void);
int gpu_await_everything(struct context *context);
void gpu_wait(pthread_cond_t *condition);

/* What tests can read with `double_counter`. The first three are bytes copied, by direction. */
enum {
    CONTEXTS = 3,
    IMPORTS,
    LIVE_OBJECTS,
    PAGEABLE_BYTES,
    CALLS,
    COPY_CALLS,
    EVENTS,
    SHARING_CALLS,
    NULL_STREAM_WAITS,
    COUNTERS
};
extern uint64_t gpu_counters[COUNTERS];
