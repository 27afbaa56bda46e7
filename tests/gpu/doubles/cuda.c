/* A double of libcuda, after NVIDIA's driver API reference. A call that needs a context fails
 * without one, and every call fails before cuInit. */
#include "gpu.h"

enum { MOST_GPUS = 16, DEPTH = 16 };

static bool initialized;
static struct context primaries[MOST_GPUS];
static int retains[MOST_GPUS];
static __thread struct context *stack[DEPTH];
static __thread int depth;

static struct context *current(void) { return depth ? stack[depth - 1] : NULL; }

#define STARTED                                                                                    \
    LOCKED;                                                                                        \
    if (!initialized)                                                                              \
    return NOT_INITIALIZED

#define IN_CONTEXT                                                                                 \
    STARTED;                                                                                       \
    if (!current())                                                                                \
        return INVALID_CONTEXT;                                                                    \
    if (!current()->id)                                                                            \
    return CONTEXT_IS_DESTROYED

EXPORT int cuDriverGetVersion(int *version) {
    *version = gpu_setting("POLYRAIL_TEST_GPU_VERSION", 12040);
    return OK;
}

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

/* Handles are opaque, so they are not the ordinals here. */
static int ordinal(int handle) { return handle - 100; }

EXPORT int cuDeviceGet(int *handle, int device) { STARTED; return *handle = device + 100, gpu_check_device(device); }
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
EXPORT int cuCtxGetDevice(int *handle) { IN_CONTEXT; return *handle = current()->device + 100, OK; }

EXPORT int cuCtxPopCurrent_v2(struct context **context) {
    STARTED;
    return depth ? (*context = stack[--depth], OK) : INVALID_CONTEXT;
}

EXPORT int cuCtxGetId(struct context *context, unsigned long long *id) {
    STARTED;
    if (!(context = context ?: current()))
        return INVALID_CONTEXT;
    return (*id = context->id) ? OK : CONTEXT_IS_DESTROYED;
}

/* An unknown pointer has zero for every attribute. */
static int attribute(int name, void *value, const struct block *block) {
    static const struct block none = {.device = -2};
    unsigned type = !block ? 0 : block->kind == PINNED ? 1 : 2;
    block = block ?: &none;
    switch (name) {
    case 1: return *(void **)value = block->context, OK;
    case 2: return *(unsigned *)value = type, OK;
    case 6: return *(unsigned *)value = block->synchronous, OK;
    case 7: return *(uint64_t *)value = block->id, OK;
    case 8: return *(unsigned *)value = block->kind == MANAGED, OK;
    case 9: return *(int *)value = block->device, OK;
    case 11: return *(uintptr_t *)value = block->base, OK;
    case 12: return *(size_t *)value = block->length, OK;
    default: return INVALID_VALUE;
    }
}

EXPORT int cuPointerGetAttributes(unsigned count, int *names, void **values, uintptr_t address) {
    STARTED;
    for (unsigned index = 0; index < count; index++)
        TRY(attribute(names[index], values[index], gpu_find(address)));
    return OK;
}

EXPORT int cuPointerGetAttribute(void *value, int name, uintptr_t address) {
    STARTED;
    return gpu_find(address) ? attribute(name, value, gpu_find(address)) : INVALID_VALUE;
}

EXPORT int cuPointerSetAttribute(const unsigned *value, int name, uintptr_t address) {
    IN_CONTEXT;
    struct block *block = gpu_find(address);
    if (!block || name != 6)
        return INVALID_VALUE;
    return block->kind == POOLED ? NOT_SUPPORTED : (block->synchronous = *value, OK);
}

EXPORT int cuMemAlloc_v2(uintptr_t *address, size_t length) { IN_CONTEXT; return gpu_allocate(current(), DEVICE, length, address); }

EXPORT int cuMemAllocManaged(uintptr_t *address, size_t length, unsigned flags) {
    IN_CONTEXT;
    return flags == 1 || flags == 2 ? gpu_allocate(current(), MANAGED, length, address) : INVALID_VALUE;
}

EXPORT int cuMemAllocAsync(uintptr_t *address, size_t length, struct stream *stream) {
    IN_CONTEXT;
    return stream ? gpu_allocate(current(), POOLED, length, address) : INVALID_HANDLE;
}

EXPORT int cuMemFree_v2(uintptr_t address) { IN_CONTEXT; return gpu_release(address, 1 << DEVICE | 1 << MANAGED | 1 << POOLED); }
EXPORT int cuMemHostUnregister(uintptr_t address) { IN_CONTEXT; return gpu_release(address, 1 << PINNED); }
EXPORT int cuIpcCloseMemHandle(uintptr_t address) { IN_CONTEXT; return gpu_release(address, 1 << IMPORTED); }
EXPORT int cuIpcGetMemHandle(ipc_handle *handle, uintptr_t address) { IN_CONTEXT; return gpu_export(handle, address); }

EXPORT int cuMemHostRegister_v2(uintptr_t address, size_t length, unsigned flags) {
    IN_CONTEXT;
    return flags & ~0xfu ? INVALID_VALUE : gpu_pin(current(), address, length);
}

EXPORT int cuIpcOpenMemHandle_v2(uintptr_t *address, ipc_handle handle, unsigned flags) {
    IN_CONTEXT;
    return flags == 1 ? gpu_import(current(), handle, address) : INVALID_VALUE;
}

EXPORT int cuMemGetHandleForAddressRange(int *file, uintptr_t address, size_t length, int type, unsigned long long flags) {
    IN_CONTEXT;
    return type == 1 && !flags ? gpu_dmabuf(file, address, length) : INVALID_VALUE;
}

EXPORT int cuStreamCreate(struct stream **stream, unsigned flags) { IN_CONTEXT; return flags > 1 ? INVALID_VALUE : gpu_create_stream(current(), stream); }
EXPORT int cuStreamDestroy_v2(struct stream *stream) { IN_CONTEXT; return gpu_destroy_stream(stream); }
EXPORT int cuStreamSynchronize(struct stream *stream) { IN_CONTEXT; return gpu_synchronize(stream); }
EXPORT int cuEventCreate(struct event **event, unsigned flags) { IN_CONTEXT; return flags > 7 ? INVALID_VALUE : gpu_create_event(current(), event); }
EXPORT int cuEventDestroy_v2(struct event *event) { IN_CONTEXT; return gpu_destroy_event(event); }
EXPORT int cuEventRecord(struct event *event, struct stream *stream) { IN_CONTEXT; return gpu_record(event, stream); }
EXPORT int cuEventQuery(struct event *event) { IN_CONTEXT; return gpu_query(event); }

#define COPY(name, direction)                                                                      \
    EXPORT int name(uintptr_t to, uintptr_t from, size_t length, struct stream *stream) {          \
        IN_CONTEXT;                                                                                \
        return gpu_copy(current(), stream, direction, to, from, length);                           \
    }

COPY(cuMemcpyDtoHAsync_v2, TO_HOST)
COPY(cuMemcpyHtoDAsync_v2, FROM_HOST)
COPY(cuMemcpyDtoDAsync_v2, ON_DEVICE)
