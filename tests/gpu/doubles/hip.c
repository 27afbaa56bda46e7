/* A double of libamdhip64, after AMD's headers. POLYRAIL_TEST_GPU_VERSION is the major version,
 * which decides the numbers of the memory types and the flag that IPC takes. It follows
 * ROCm's `clr`, and stands in for the HSA runtime beneath it too. */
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

static struct context *context_of(int device) {
    if (!contexts[device].id)
        gpu_start_context(&contexts[device], device);
    return &contexts[device];
}

static struct context *current(void) { return context_of(device_now); }

/* HIP takes all that only HSA knows for one allocation on GPU 0, its "arena". */
static struct block *known_to_hip(uintptr_t address) {
    static struct block arena = {.kind = FOREIGN, .base = 0x100, .length = SIZE_MAX, .id = 1};
    struct block *block = gpu_find(address);
    bool is_foreign = block && (block->kind == FOREIGN || block->origin.spare);
    return !is_foreign ? block : major() == 5 ? NULL : &arena;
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
    struct block *block = known_to_hip(address);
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
    struct block *here = gpu_find(kind == 2 ? from : to);
    if (here && here->kind == FOREIGN && here->device != device_now && !gpu_has_access(device_now, here->device))
        return INVALID_VALUE;
    gpu_counters[COPY_CALLS]++;
    return gpu_copy(current(), stream, directions[kind - 1], to, from, length);
}

/* Within a GPU it returns early, unless both ends are marked as synchronous. */
static int copy_in_order(uintptr_t to, uintptr_t from, size_t length) {
    struct block *target = gpu_find(to), *source = gpu_find(from);
    bool early = gpu_direction(to, from) == ON_DEVICE && target->device == source->device &&
                 !(target->synchronous && source->synchronous);
    return gpu_copy_in_order(early ? context_of(target->device) : current(), to, from, length, !early);
}

static int synchronize(struct stream *stream) {
    return stream ? gpu_synchronize(stream) : gpu_unsafe_call() ?: gpu_use_null_stream() ?: gpu_drain(current());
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
API(hipMemGetAddressRange(uintptr_t *base, size_t *length, uintptr_t address), range_of(base, length, known_to_hip(address)))
API(hipPointerGetAttribute(uint32_t *value, int name, uintptr_t address), name == 7 && known_to_hip(address) ? (*value = known_to_hip(address)->id, OK) : INVALID_VALUE)
API(hipPointerSetAttribute(const unsigned *value, int name, uintptr_t address), name == 6 && gpu_find(address) ? (gpu_find(address)->synchronous = *value, OK) : INVALID_VALUE)
API(hipMemGetInfo(size_t *free, size_t *total), (*free = gpu_free_bytes(), *total = (size_t)80 << 30, OK))

API(hipMalloc(uintptr_t *address, size_t length), gpu_unsafe_call() ?: gpu_allocate(current(), DEVICE, length, address))
API(hipMallocManaged(uintptr_t *address, size_t length, unsigned flags), flags == 1 || flags == 2 ? gpu_allocate(current(), MANAGED, length, address) : INVALID_VALUE)
API(hipFree(uintptr_t address), gpu_unsafe_call() ?: gpu_drain(current()) ?: gpu_release(address, 1 << DEVICE | 1 << MANAGED))
API(hipHostRegister(uintptr_t address, size_t length, unsigned flags), flags & ~0xfu ? INVALID_VALUE : gpu_unsafe_call() ?: gpu_pin(current(), address, length))
API(hipHostUnregister(uintptr_t address), gpu_release(address, 1 << PINNED))
API(hipIpcGetMemHandle(ipc_handle *handle, uintptr_t address), gpu_export(handle, address, DEVICE))
API(hipIpcOpenMemHandle(uintptr_t *address, ipc_handle handle, unsigned flags), flags == (major() > 5) ? gpu_import(current(), handle, false, address) : INVALID_VALUE)
/* It waits for every stream of the program. */
API(hipIpcCloseMemHandle(uintptr_t address), (gpu_await_kernel(), gpu_release(address, 1 << IMPORTED)))
API(hipMemGetHandleForAddressRange(int *file, uintptr_t address, size_t length, int type, unsigned long long flags), major() < 7 ? NOT_SUPPORTED : type == 1 && !flags ? gpu_dmabuf(file, address, length) : INVALID_VALUE)

API(hipStreamCreateWithFlags(struct stream **stream, unsigned flags), flags > 1 ? INVALID_VALUE : gpu_create_stream(current(), flags, stream))
API(hipDeviceGetStreamPriorityRange(int *least, int *greatest), (*least = 1, *greatest = -1, OK))
API(hipStreamCreateWithPriority(struct stream **stream, unsigned flags, int priority), flags > 1 ? INVALID_VALUE : gpu_create_stream(current(), flags | (priority < 0 ? URGENT : 0), stream))
API(hipStreamIsCapturing(struct stream *stream, int *status), (*status = 0, stream ? NOT_SUPPORTED : gpu_null_stream_state()))
API(hipStreamBeginCapture(struct stream *stream, int mode), mode ? NOT_SUPPORTED : gpu_begin_capture(stream))
API(hipStreamEndCapture(struct stream *stream, void **graph), (*graph = stream, gpu_end_capture()))
API(hipThreadExchangeStreamCaptureMode(int *mode), gpu_exchange_capture_mode(mode))
API(hipMemcpy(uintptr_t to, uintptr_t from, size_t length, int kind), kind == 4 ? copy_in_order(to, from, length) : NOT_SUPPORTED)
API(hipStreamDestroy(struct stream *stream), gpu_destroy_stream(stream))
API(hipStreamSynchronize(struct stream *stream), synchronize(stream))
API(hipEventCreateWithFlags(struct event **event, unsigned flags), flags > 7 ? INVALID_VALUE : gpu_create_event(current(), event))
API(hipEventDestroy(struct event *event), gpu_destroy_event(event))
API(hipEventRecord(struct event *event, struct stream *stream), gpu_record(event, stream))
API(hipEventQuery(struct event *event), gpu_query(event))
API(hipMemcpyAsync(uintptr_t to, uintptr_t from, size_t length, int kind, struct stream *stream), copy(to, from, length, kind, stream))

/* HSA. An agent is its GPU's number plus one, and every failure is an invalid argument. */
enum { HSA_FAILURE = 0x1001, HSA_HANDLE = 32 };

struct pointer_info {
    uint32_t size, type;
    uintptr_t agent_base, host_base;
    size_t length;
    void *user_data;
    uint64_t owner;
    uint32_t flags;
};

#define HSA(signature, result)                                                                     \
    EXPORT int signature {                                                                         \
        LOCKED;                                                                                    \
        return (result) ? HSA_FAILURE : OK;                                                        \
    }

static int pointer_info(struct block *block, struct pointer_info *info) {
    static const uint32_t types[] = {[DEVICE] = 1, [FOREIGN] = 1, [IMPORTED] = 4, [PINNED] = 2, [RESERVED] = 0};
    if (info->size < sizeof *info)
        return INVALID_VALUE;
    *info = (struct pointer_info){.size = sizeof *info};
    if (block && types[block->kind])
        *info = (struct pointer_info){sizeof *info, types[block->kind], block->base, 0, block->length, block->parent, block->device + 1, 0};
    return OK;
}

static int agent_info(int device, int name, uint32_t *value) {
    TRY(gpu_check_device(device));
    *value = name == 17 ? 1 : name == 0xa006 ? (0x3b + device) << 8 : 0;
    return name == 17 || name == 0xa006 || name == 0xa00f ? OK : INVALID_VALUE;
}

static int ipc_create(uintptr_t address, size_t length, void *short_handle) {
    ipc_handle handle;
    TRY(gpu_export(&handle, address, FOREIGN));
    handle.spare = 1;
    return memcpy(short_handle, &handle, HSA_HANDLE), length == handle.length ? OK : INVALID_VALUE;
}

static int ipc_attach(const void *short_handle, size_t length, uintptr_t *address) {
    ipc_handle handle = {0};
    memcpy(&handle, short_handle, HSA_HANDLE);
    return length == handle.length ? gpu_import(current(), handle, false, address) : INVALID_VALUE;
}

/* The dma-buf is of the whole allocation. */
static int export_dmabuf(uintptr_t address, size_t length, int *file, uint64_t *offset) {
    struct block *block = gpu_find(address);
    if (!block || length > block->base + block->length - address)
        return INVALID_VALUE;
    *offset = address - block->base;
    return gpu_dmabuf(file, block->base, (block->length + getpagesize() - 1) / getpagesize() * getpagesize());
}

HSA(hsa_amd_pointer_info(uintptr_t address, struct pointer_info *info, void *allocate, void *count, void *agents), allocate || count || agents || pointer_info(gpu_find(address), info))
HSA(hsa_amd_pointer_info_set_userdata(uintptr_t address, void *data), gpu_find(address) ? (gpu_find(address)->parent = data, OK) : INVALID_VALUE)
HSA(hsa_agent_get_info(uint64_t agent, int name, uint32_t *value), agent_info(agent - 1, name, value))
HSA(hsa_amd_ipc_memory_create(uintptr_t address, size_t length, void *handle), ipc_create(address, length, handle))
HSA(hsa_amd_ipc_memory_attach(const void *handle, size_t length, uint32_t count, void *agents, uintptr_t *address), count || agents || ipc_attach(handle, length, address))
HSA(hsa_amd_ipc_memory_detach(uintptr_t address), gpu_release(address, 1 << IMPORTED))
HSA(hsa_amd_portable_export_dmabuf(uintptr_t address, size_t length, int *file, uint64_t *offset), major() < 6 || export_dmabuf(address, length, file, offset))
/* A pool is its GPU's number. */
HSA(hsa_amd_memory_pool_allocate(uint64_t pool, size_t length, uint32_t flags, uintptr_t *address), flags || gpu_allocate(context_of(pool), FOREIGN, length, address))
HSA(hsa_amd_memory_pool_free(uintptr_t address), gpu_release(address, 1 << FOREIGN))
