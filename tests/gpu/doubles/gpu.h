/* A strict model of a GPU, shared by the doubles of libcuda and libamdhip64.
 *
 * Device memory faults when the CPU touches it. Copies run late, and a freed address is the next
 * one allocated. Handles work between processes and never within one.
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
};

enum kind { DEVICE, POOLED, IMPORTED, MANAGED, PINNED };
enum direction { TO_HOST, FROM_HOST, ON_DEVICE };

struct context {
    int device;
    /* 0 once it is destroyed. */
    uint64_t id;
};

typedef struct {
    int64_t pid, file;
    uint64_t inode, base, length;
    int64_t device, unused[2];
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
    bool synchronous;
    struct context *context;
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
int gpu_allocate(struct context *context, enum kind kind, size_t length, uintptr_t *address);
int gpu_pin(struct context *context, uintptr_t address, size_t length);
/* Frees, unpins or unmaps a block whose kind is in the mask. */
int gpu_release(uintptr_t address, unsigned kinds);
int gpu_export(ipc_handle *handle, uintptr_t address);
int gpu_import(struct context *context, ipc_handle handle, uintptr_t *address);
int gpu_dmabuf(int *file, uintptr_t address, size_t length);

int gpu_create_stream(struct context *context, struct stream **stream);
int gpu_destroy_stream(struct stream *stream);
int gpu_create_event(struct context *context, struct event **event);
int gpu_destroy_event(struct event *event);
int gpu_copy(struct context *context, struct stream *stream, enum direction direction,
             uintptr_t to, uintptr_t from, size_t length);
int gpu_record(struct event *event, struct stream *stream);
int gpu_query(struct event *event);
int gpu_synchronize(struct stream *stream);

/* What tests can read with `double_counter`. The first three are bytes copied, by direction. */
enum { CONTEXTS = 3, IMPORTS, LIVE_OBJECTS, PAGEABLE_BYTES, CALLS, COUNTERS };
extern uint64_t gpu_counters[COUNTERS];
