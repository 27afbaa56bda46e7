/* A double of libcuda, after NVIDIA's driver API reference. A call that needs a context fails
 * without one, and every call fails before cuInit. */
#include "cuda.h"

enum { MOST_GPUS = 16, DEPTH = 16, SYNC_MEMOPS = 0x80 };

bool initialized;
static struct context primaries[MOST_GPUS];
static int retains[MOST_GPUS];
static __thread struct context *stack[DEPTH];
static __thread int depth;

struct context *current(void) { return depth ? stack[depth - 1] : NULL; }

static int version(void) { return gpu_setting("POLYRAIL_TEST_GPU_VERSION", 12080); }

/* A primary context keeps its handle. Passing any other after its end is undefined. */
static void check_handle(struct context *context) {
    if (!context->id && (context < primaries || context >= primaries + MOST_GPUS))
        gpu_die("a destroyed context was passed to the driver");
}

EXPORT int cuDriverGetVersion(int *found) { return *found = version(), OK; }

EXPORT int cuGetErrorString(int error, const char **text) { return *text = gpu_error_text(error), OK; }

EXPORT int cuGetErrorName(int error, const char **text) {
    switch (error) {
    case INVALID_VALUE: return *text = "CUDA_ERROR_INVALID_VALUE", OK;
    case OUT_OF_MEMORY: return *text = "CUDA_ERROR_OUT_OF_MEMORY", OK;
    case NO_DEVICE: return *text = "CUDA_ERROR_NO_DEVICE", OK;
    default: return *text = NULL, INVALID_VALUE;
    }
}

EXPORT int cuInit(unsigned flags) {
    LOCKED;
    if (flags)
        return INVALID_VALUE;
    initialized = gpu_count() > 0;
    return initialized ? OK : NO_DEVICE;
}

EXPORT int cuDeviceGetCount(int *count) { STARTED; return *count = gpu_count(), OK; }

/* UCX counts on two things that the real driver allows and its reference does not. */
static bool is_lenient(void) { return gpu_setting("POLYRAIL_TEST_GPU_LENIENT", 0); }

/* Handles are opaque, so they are not the ordinals here. */
static int first_handle(void) { return is_lenient() ? 0 : 100; }
static int ordinal(int handle) { return handle - first_handle(); }

EXPORT int cuDeviceGet(int *handle, int device) { STARTED; return *handle = device + first_handle(), gpu_check_device(device); }
EXPORT int cuDeviceGetName(char *name, int length, int device) { STARTED; return gpu_name(name, length, ordinal(device)); }
EXPORT int cuDeviceGetPCIBusId(char *bus, int length, int device) { STARTED; return gpu_bus_id(bus, length, ordinal(device)); }

EXPORT int cuDeviceCanAccessPeer(int *access, int device, int peer) {
    STARTED;
    *access = device != peer && gpu_has_access(ordinal(device), ordinal(peer));
    return gpu_check_device(ordinal(device)) ?: gpu_check_device(ordinal(peer));
}

EXPORT int cuDeviceGetP2PAttribute(int *value, int attribute, int device, int peer) {
    STARTED;
    *value = gpu_has_link(ordinal(device), ordinal(peer));
    return device == peer ? INVALID_DEVICE : attribute == 3 ? OK : INVALID_VALUE;
}

EXPORT int cuDevicePrimaryCtxRetain(struct context **context, int handle) {
    STARTED;
    int device = ordinal(handle);
    TRY(gpu_check_device(device));
    if (!primaries[device].id)
        gpu_start_context(&primaries[device], device);
    retains[device]++;
    *context = &primaries[device];
    return OK;
}

EXPORT int cuDevicePrimaryCtxRelease_v2(int handle) {
    STARTED;
    int device = ordinal(handle);
    TRY(gpu_check_device(device));
    if (retains[device] == 0)
        return INVALID_CONTEXT;
    if (--retains[device] == 0)
        gpu_end_context(&primaries[device]);
    return OK;
}

EXPORT int cuDevicePrimaryCtxGetState(int handle, unsigned *flags, int *active) {
    STARTED;
    TRY(gpu_check_device(ordinal(handle)));
    return *flags = 0, *active = primaries[ordinal(handle)].id != 0, OK;
}

static int push(struct context *context) {
    if (!context || depth == DEPTH)
        return INVALID_VALUE;
    check_handle(context);
    stack[depth++] = context;
    return OK;
}

EXPORT int cuCtxCreate_v2(struct context **context, unsigned flags, int handle) {
    STARTED;
    TRY(flags ? INVALID_VALUE : gpu_check_device(ordinal(handle)));
    gpu_start_context(*context = malloc(sizeof **context), ordinal(handle));
    return push(*context);
}

EXPORT int cuCtxDestroy_v2(struct context *context) {
    STARTED;
    depth -= current() == context;
    return gpu_end_context(context), OK;
}

EXPORT int cuCtxPushCurrent_v2(struct context *context) { STARTED; return push(context); }
EXPORT int cuCtxGetCurrent(struct context **context) { STARTED; return *context = current(), OK; }
EXPORT int cuCtxGetDevice(int *handle) { IN_CONTEXT; return *handle = current()->device + first_handle(), OK; }

EXPORT int cuCtxPopCurrent_v2(struct context **context) {
    STARTED;
    if (depth && context)
        *context = current();
    return depth ? (depth--, OK) : INVALID_CONTEXT;
}

EXPORT int cuCtxGetId(struct context *context, unsigned long long *id) {
    STARTED;
    if (!(context = context ?: current()))
        return INVALID_CONTEXT;
    check_handle(context);
    return (*id = context->id) ? OK : CONTEXT_IS_DESTROYED;
}

EXPORT int cuCtxGetFlags(unsigned *flags) { IN_CONTEXT; return *flags = current()->flags, OK; }
EXPORT int cuCtxSynchronize(void) { IN_CONTEXT; return gpu_await_everything(current()); }

/* A change waits for all that runs in the context, which spoils a capture in any mode. */
EXPORT int cuCtxSetFlags(unsigned flags) {
    IN_CONTEXT;
    TRY(version() < 12010 ? NOT_SUPPORTED : flags == current()->flags ? OK : gpu_await_everything(current()));
    return current()->flags = flags, OK;
}

/* An unknown pointer has zero for every attribute. The range of virtual memory is its reservation. */
static int attribute(int name, void *value, uintptr_t address) {
    static const struct block none = {.device = -2, .kind = RESERVED};
    const struct block *block = gpu_find(address) ?: &none, *range = gpu_reservation(address) ?: block;
    switch (name) {
    case 1: return *(void **)value = block->context, OK;
    case 2: return *(unsigned *)value = range == &none ? 0 : block->kind == PINNED || block->kind == HOST ? 1 : 2, OK;
    case 6: return *(bool *)value = block->synchronous, OK;
    case 7: return *(uint64_t *)value = block->id, OK;
    case 8: return *(unsigned *)value = block->kind == MANAGED, OK;
    case 9: return *(int *)value = block->device, OK;
    case 10: return *(unsigned *)value = block->kind == DEVICE, OK;
    case 11: return *(uintptr_t *)value = range->base, OK;
    case 12: return *(size_t *)value = range->length, OK;
    case 13: return *(bool *)value = block != &none, OK;
    case 14: return *(uint64_t *)value = block->parent ? ((struct shareable *)block->parent)->types : 0, OK;
    case 15: return *(unsigned *)value = block->kind <= VIRTUAL, OK;
    case 17: return *(void **)value = block->kind == VIRTUAL ? NULL : block->parent, OK;
    case 20: return *(uint64_t *)value = block->parent ? ((struct shareable *)block->parent)->id : block->id, OK;
    default: return INVALID_VALUE;
    }
}

EXPORT int cuPointerGetAttributes(unsigned count, int *names, void **values, uintptr_t address) {
    STARTED;
    for (unsigned index = 0; index < count; index++)
        TRY(names[index] == 20 ? INVALID_VALUE : attribute(names[index], values[index], address));
    return OK;
}

EXPORT int cuPointerGetAttribute(void *value, int name, uintptr_t address) {
    STARTED;
    return gpu_find(address) ? attribute(name, value, address) : INVALID_VALUE;
}

EXPORT int cuPointerSetAttribute(const unsigned *value, int name, uintptr_t address) {
    IN_CONTEXT;
    struct block *block = gpu_find(address);
    if (!block || name != 6)
        return INVALID_VALUE;
    return block->context ? (block->synchronous = *value, gpu_drain(block->context)) : NOT_SUPPORTED;
}

EXPORT int cuMemGetAddressRange_v2(uintptr_t *base, size_t *length, uintptr_t address) {
    IN_CONTEXT;
    struct block *block = gpu_find(address);
    if (block && base)
        *base = block->base;
    if (block && length)
        *length = block->length;
    return block ? OK : NOT_FOUND;
}

EXPORT int cuMemGetInfo_v2(size_t *free, size_t *total) { IN_CONTEXT; return *free = gpu_free_bytes(), *total = (size_t)80 << 30, OK; }

/* A call that a capture forbids. */
#define UNCAPTURED IN_CONTEXT; TRY(gpu_unsafe_call())

EXPORT int cuMemAlloc_v2(uintptr_t *address, size_t length) { UNCAPTURED; return gpu_allocate(current(), DEVICE, length, address); }
EXPORT int cuMemAllocHost_v2(uintptr_t *address, size_t length) { UNCAPTURED; return gpu_allocate(current(), HOST, length, address); }

EXPORT int cuMemAllocManaged(uintptr_t *address, size_t length, unsigned flags) {
    UNCAPTURED;
    return flags == 1 || flags == 2 ? gpu_allocate(current(), MANAGED, length, address) : INVALID_VALUE;
}

EXPORT int cuMemFree_v2(uintptr_t address) {
    UNCAPTURED;
    struct block *block = gpu_find(address);
    if (block && block->parent)
        return gpu_release(address, 1 << POOLED | 1 << IMPORTED);
    return gpu_drain(current()), gpu_release(address, 1 << DEVICE | 1 << MANAGED);
}

EXPORT int cuMemFreeHost(uintptr_t address) { UNCAPTURED; return gpu_await_kernel(), gpu_release(address, 1 << HOST); }
EXPORT int cuMemHostUnregister(uintptr_t address) { UNCAPTURED; return gpu_await_kernel(), gpu_release(address, 1 << PINNED); }
EXPORT int cuIpcCloseMemHandle(uintptr_t address) { UNCAPTURED; return gpu_await_kernel(), gpu_release(address, 1 << IMPORTED); }

EXPORT int cuIpcGetMemHandle(ipc_handle *handle, uintptr_t address) {
    IN_CONTEXT;
    return gpu_export(handle, is_lenient() && gpu_find(address) ? gpu_find(address)->base : address, DEVICE);
}

EXPORT int cuMemHostRegister_v2(uintptr_t address, size_t length, unsigned flags) {
    UNCAPTURED;
    return flags & ~0xfu ? INVALID_VALUE : gpu_pin(current(), address, length);
}

EXPORT int cuIpcOpenMemHandle_v2(uintptr_t *address, ipc_handle handle, unsigned flags) {
    UNCAPTURED;
    return flags == 1 ? gpu_import(current(), handle, true, address) : INVALID_VALUE;
}

EXPORT int cuMemGetHandleForAddressRange(int *file, uintptr_t address, size_t length, int type, unsigned long long flags) {
    IN_CONTEXT;
    return type == 1 && !flags ? gpu_dmabuf(file, address, length) : INVALID_VALUE;
}

/* 1 names the legacy stream too. */
static bool is_null(struct stream *stream) { return (uintptr_t)stream <= 1; }

/* No stream queues behind another's kernel. */
EXPORT int cuStreamCreate(struct stream **stream, unsigned flags) { IN_CONTEXT; return flags > 1 ? INVALID_VALUE : gpu_create_stream(current(), flags | URGENT, stream); }
EXPORT int cuStreamDestroy_v2(struct stream *stream) { IN_CONTEXT; return gpu_destroy_stream(stream); }

EXPORT int cuStreamSynchronize(struct stream *stream) {
    UNCAPTURED;
    gpu_counters[NULL_STREAM_WAITS] += is_null(stream);
    return is_null(stream) ? gpu_use_null_stream() ?: gpu_drain(current()) : gpu_synchronize(stream);
}

EXPORT int cuStreamIsCapturing(struct stream *stream, int *status) { IN_CONTEXT; return *status = 0, is_null(stream) ? gpu_null_stream_state() : NOT_SUPPORTED; }
EXPORT int cuStreamBeginCapture_v2(struct stream *stream, int mode) { IN_CONTEXT; return mode ? NOT_SUPPORTED : gpu_begin_capture(stream); }
EXPORT int cuStreamEndCapture(struct stream *stream, void **graph) { IN_CONTEXT; return *graph = stream, gpu_end_capture(); }
EXPORT int cuThreadExchangeStreamCaptureMode(int *mode) { STARTED; return gpu_exchange_capture_mode(mode); }
EXPORT int cuEventCreate(struct event **event, unsigned flags) { IN_CONTEXT; return flags > 7 ? INVALID_VALUE : gpu_create_event(current(), event); }
EXPORT int cuEventDestroy_v2(struct event *event) { STARTED; return gpu_destroy_event(event); }
EXPORT int cuEventRecord(struct event *event, struct stream *stream) { STARTED; return gpu_record(event, stream); }
EXPORT int cuEventQuery(struct event *event) { STARTED; return gpu_query(event); }

#define COPY(name, direction)                                                                      \
    EXPORT int name(uintptr_t to, uintptr_t from, size_t length, struct stream *stream) {          \
        IN_CONTEXT;                                                                                \
        gpu_counters[COPY_CALLS]++;                                                                \
        return gpu_copy(current(), stream, direction, to, from, length);                           \
    }

COPY(cuMemcpyDtoHAsync_v2, TO_HOST)
COPY(cuMemcpyHtoDAsync_v2, FROM_HOST)
COPY(cuMemcpyDtoDAsync_v2, ON_DEVICE)
COPY(cuMemcpyAsync, gpu_direction(to, from))

/* As CUDA 12.8 has it. The first word of the attributes is the order of access to the sources. */
EXPORT int cuMemcpyBatchAsync(uintptr_t *to, uintptr_t *from, size_t *lengths, size_t count, int *attributes,
                              size_t *firsts, size_t kinds, size_t *failed, struct stream *stream) {
    IN_CONTEXT;
    if (version() < 12080)
        return NOT_SUPPORTED;
    if (kinds != 1 || *firsts || *attributes != 1)
        return *failed = SIZE_MAX, INVALID_VALUE;
    gpu_counters[COPY_CALLS]++;
    for (size_t index = 0; (*failed = index) < count; index++)
        TRY(gpu_copy(current(), stream, gpu_direction(to[index], from[index]), to[index], from[index], lengths[index]));
    return OK;
}

static bool is_synchronous(uintptr_t address) { return gpu_find(address) && gpu_find(address)->synchronous; }

/* By "API synchronization behavior", a copy to a GPU may return before it has run. */
EXPORT int cuMemcpy(uintptr_t to, uintptr_t from, size_t length) {
    UNCAPTURED;
    bool waits = current()->flags & SYNC_MEMOPS || is_synchronous(to) || is_synchronous(from);
    return gpu_copy_in_order(current(), to, from, length, waits || gpu_direction(to, from) == TO_HOST);
}
