/* A double of libamdhip64, after AMD's headers. POLYRAIL_TEST_GPU_VERSION is the major version,
 * which decides the numbers of the memory types and the flag that IPC takes. */
#include "gpu.h"

enum { MOST_GPUS = 16 };

struct attributes {
    int type, device;
    uintptr_t device_pointer, host_pointer;
    int is_managed;
    unsigned allocation_flags;
};

static struct context contexts[MOST_GPUS];
static __thread int device_now, last_error;

static int major(void) { return gpu_setting("POLYRAIL_TEST_GPU_VERSION", 5); }

static struct context *current(void) {
    if (!contexts[device_now].id)
        gpu_start_context(&contexts[device_now], device_now);
    return &contexts[device_now];
}

/* Defines a function whose failure stays as the thread's last error. */
#define API(signature, result)                                                                     \
    EXPORT int signature {                                                                         \
        LOCKED;                                                                                    \
        int code = gpu_count() ? (result) : NO_DEVICE;                                             \
        last_error = code ?: last_error;                                                           \
        return code;                                                                               \
    }

EXPORT int hipGetLastError(void) {
    int code = last_error;
    return last_error = OK, code;
}

EXPORT const char *hipGetErrorString(int error) { return gpu_error_text(error); }
EXPORT const char *hipGetErrorName(int error) { return error == NO_DEVICE ? "hipErrorNoDevice" : "hipErrorUnknown"; }

static int attributes_of(struct attributes *found, uintptr_t address) {
    struct block *block = gpu_find(address);
    bool old = major() == 5;
    *found = (struct attributes){.device = -2};
    if (!block)
        return old || !address ? INVALID_VALUE : OK;
    found->device = block->device;
    found->device_pointer = address;
    found->is_managed = block->kind == MANAGED;
    if (block->kind == MANAGED)
        found->type = old ? 0 : 3;
    else if (block->kind == PINNED)
        found->type = old ? 0 : 1;
    else
        found->type = old ? 1 : 2;
    return OK;
}

static int range_of(uintptr_t *base, size_t *length, struct block *block) {
    return block ? (*base = block->base, *length = block->length, OK) : NOT_FOUND;
}

static int copy(uintptr_t to, uintptr_t from, size_t length, int kind, struct stream *stream) {
    static const enum direction directions[] = {FROM_HOST, TO_HOST, ON_DEVICE};
    if (kind < 1 || kind > 3)
        return INVALID_VALUE;
    return gpu_copy(current(), stream, directions[kind - 1], to, from, length);
}

API(hipRuntimeGetVersion(int *version), (*version = major() * 10000000 + 221153, OK))
API(hipGetDeviceCount(int *count), (*count = gpu_count(), OK))
API(hipGetDevice(int *device), (*device = device_now, OK))
API(hipSetDevice(int device), gpu_check_device(device) ?: (device_now = device, OK))
API(hipDeviceGetName(char *name, int length, int device), gpu_name(name, length, device))
API(hipDeviceGetPCIBusId(char *bus, int length, int device), gpu_bus_id(bus, length, device))
API(hipDeviceCanAccessPeer(int *access, int device, int peer), (*access = device != peer && gpu_has_access(device, peer), OK))
API(hipExtGetLinkTypeAndHopCount(int device, int peer, uint32_t *link, uint32_t *hops), (*link = gpu_has_link(device, peer) ? 4 : 2, *hops = 1, OK))

API(hipPointerGetAttributes(struct attributes *found, uintptr_t address), attributes_of(found, address))
API(hipMemGetAddressRange(uintptr_t *base, size_t *length, uintptr_t address), range_of(base, length, gpu_find(address)))
API(hipPointerGetAttribute(uint32_t *value, int name, uintptr_t address), name == 7 && gpu_find(address) ? (*value = gpu_find(address)->id, OK) : INVALID_VALUE)

API(hipMalloc(uintptr_t *address, size_t length), gpu_allocate(current(), DEVICE, length, address))
API(hipMallocManaged(uintptr_t *address, size_t length, unsigned flags), flags == 1 || flags == 2 ? gpu_allocate(current(), MANAGED, length, address) : INVALID_VALUE)
API(hipFree(uintptr_t address), gpu_release(address, 1 << DEVICE | 1 << MANAGED))
API(hipHostRegister(uintptr_t address, size_t length, unsigned flags), flags & ~0xfu ? INVALID_VALUE : gpu_pin(current(), address, length))
API(hipHostUnregister(uintptr_t address), gpu_release(address, 1 << PINNED))
API(hipIpcGetMemHandle(ipc_handle *handle, uintptr_t address), gpu_export(handle, address))
API(hipIpcOpenMemHandle(uintptr_t *address, ipc_handle handle, unsigned flags), flags == (major() > 5) ? gpu_import(current(), handle, address) : INVALID_VALUE)
API(hipIpcCloseMemHandle(uintptr_t address), gpu_release(address, 1 << IMPORTED))
API(hipMemGetHandleForAddressRange(int *file, uintptr_t address, size_t length, int type, unsigned long long flags), major() < 7 ? NOT_SUPPORTED : type == 1 && !flags ? gpu_dmabuf(file, address, length) : INVALID_VALUE)

API(hipStreamCreateWithFlags(struct stream **stream, unsigned flags), flags > 1 ? INVALID_VALUE : gpu_create_stream(current(), stream))
API(hipStreamDestroy(struct stream *stream), gpu_destroy_stream(stream))
API(hipStreamSynchronize(struct stream *stream), gpu_synchronize(stream))
API(hipEventCreateWithFlags(struct event **event, unsigned flags), flags > 7 ? INVALID_VALUE : gpu_create_event(current(), event))
API(hipEventDestroy(struct event *event), gpu_destroy_event(event))
API(hipEventRecord(struct event *event, struct stream *stream), gpu_record(event, stream))
API(hipEventQuery(struct event *event), gpu_query(event))
API(hipMemcpyAsync(uintptr_t to, uintptr_t from, size_t length, int kind, struct stream *stream), copy(to, from, length, kind, stream))
