/* The model's devices and memory. */
#include "gpu.h"
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static const size_t ARENA = (size_t)8 << 30, CAPACITY = (size_t)1 << 30;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct block *blocks;
static uintptr_t arena;
static size_t used;
static uint64_t last_id;
uint64_t gpu_counters[COUNTERS];

int gpu_lock(void) {
    pthread_mutex_lock(&mutex);
    return (int)gpu_counters[CALLS]++;
}

void gpu_unlock(int *locked) {
    (void)locked;
    pthread_mutex_unlock(&mutex);
}

EXPORT uint64_t double_counter(int which) {
    LOCKED;
    gpu_counters[CALLS]--;
    return gpu_counters[which];
}

int gpu_setting(const char *name, int otherwise) {
    const char *value = getenv(name);
    return value ? atoi(value) : otherwise;
}

int gpu_count(void) { return gpu_setting("POLYRAIL_TEST_GPUS", 3); }

int gpu_check_device(int device) {
    return device >= 0 && device < gpu_count() ? OK : INVALID_DEVICE;
}

int gpu_name(char *name, int length, int device) {
    TRY(gpu_check_device(device));
    snprintf(name, length, "test double %d", device);
    return OK;
}

int gpu_bus_id(char *bus, int length, int device) {
    TRY(gpu_check_device(device));
    snprintf(bus, length, "0000:%02X:00.0", 0x3b + device);
    return OK;
}

bool gpu_has_access(int device, int peer) { return device * peer == 0 && device + peer <= 2; }

bool gpu_has_link(int device, int peer) { return device + peer == 1; }

const char *gpu_error_text(int error) {
    switch (error) {
    case INVALID_VALUE: return "invalid argument";
    case OUT_OF_MEMORY: return "out of memory";
    case NO_DEVICE: return "no capable device is detected";
    case INVALID_CONTEXT: return "invalid device context";
    case NOT_FOUND: return "named symbol not found";
    case ILLEGAL_ADDRESS: return "an illegal memory access was encountered";
    default: return "another error";
    }
}

static size_t whole_pages(size_t length) {
    size_t page = getpagesize();
    return (length + page - 1) / page * page;
}

static struct block *overlapping(uintptr_t address, size_t length) {
    struct block *block = blocks;
    while (block && (block->base >= address + length || address >= block->base + block->length))
        block = block->next;
    return block;
}

struct block *gpu_find(uintptr_t address) { return overlapping(address, 1); }

/* The lowest free addresses of a range that the CPU can never touch. */
static uintptr_t device_address(size_t length) {
    if (!arena)
        arena = (uintptr_t)mmap(0, ARENA, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    uintptr_t address = arena;
    for (struct block *taken; (taken = overlapping(address, whole_pages(length)));)
        address = taken->base + whole_pages(taken->length);
    return address;
}

/* Adds a block. Its bytes are those of `file`, or with none those at `base`. */
static struct block *add(struct context *context, enum kind kind, uintptr_t base, size_t length,
                         int file) {
    struct block *block = malloc(sizeof *block);
    char *bytes = (char *)base;
    if (file >= 0)
        bytes = mmap(0, length, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    *block = (struct block){.next = blocks, .kind = kind, .base = base, .length = length,
                            .bytes = bytes, .file = file, .device = context->device, .opens = 1,
                            .id = ++last_id, .context = kind == POOLED ? NULL : context};
    gpu_counters[LIVE_OBJECTS]++;
    return blocks = block;
}

static void discard(struct block *block) {
    struct block **link = &blocks;
    while (*link != block)
        link = &(*link)->next;
    *link = block->next;
    if (block->kind != PINNED)
        munmap(block->bytes, block->length);
    if (block->kind != PINNED && block->kind != IMPORTED)
        used -= block->length;
    if (block->file >= 0)
        close(block->file);
    gpu_counters[LIVE_OBJECTS]--;
    free(block);
}

void gpu_start_context(struct context *context, int device) {
    *context = (struct context){device, ++last_id};
    gpu_counters[CONTEXTS]++;
}

void gpu_end_context(struct context *context) {
    for (struct block *block = blocks, *next; block; block = next) {
        next = block->next;
        if (block->context == context)
            discard(block);
    }
    context->id = 0;
}

int gpu_allocate(struct context *context, enum kind kind, size_t length, uintptr_t *address) {
    if (length == 0)
        return INVALID_VALUE;
    if (length > CAPACITY - used)
        return OUT_OF_MEMORY;
    int file = -1;
    if (kind == MANAGED) {
        *address = (uintptr_t)mmap(0, length, PROT_READ | PROT_WRITE,
                                   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    } else {
        file = memfd_create("gpu double", MFD_CLOEXEC);
        if (file < 0 || ftruncate(file, whole_pages(length)))
            return OUT_OF_MEMORY;
        *address = device_address(length);
    }
    used += length;
    /* Drivers promise no content. */
    memset(add(context, kind, *address, length, file)->bytes, 0xa5, length);
    return OK;
}

int gpu_pin(struct context *context, uintptr_t address, size_t length) {
    if (!address || !length)
        return INVALID_VALUE;
    if (overlapping(address, length))
        return ALREADY_REGISTERED;
    add(context, PINNED, address, length, -1);
    return OK;
}

int gpu_release(uintptr_t address, unsigned kinds) {
    struct block *block = gpu_find(address);
    if (!block || block->base != address || !(kinds & 1u << block->kind))
        return kinds == 1u << PINNED ? NOT_REGISTERED : INVALID_VALUE;
    if (--block->opens == 0)
        discard(block);
    return OK;
}

int gpu_export(ipc_handle *handle, uintptr_t address) {
    struct block *block = gpu_find(address);
    struct stat status;
    if (!block || block->kind != DEVICE || block->base != address || fstat(block->file, &status))
        return INVALID_VALUE;
    *handle = (ipc_handle){getpid(), block->file, status.st_ino, address, block->length,
                           block->device, {0}};
    return OK;
}

int gpu_import(struct context *context, ipc_handle handle, uintptr_t *address) {
    if (handle.pid == getpid())
        return INVALID_CONTEXT;
    for (struct block *block = blocks; block; block = block->next) {
        ipc_handle *known = &block->origin;
        if (known->pid != handle.pid || known->base != handle.base || block->context != context)
            continue;
        /* The mapping of an earlier allocation at that address must be closed first. */
        if (known->inode != handle.inode)
            return ALREADY_MAPPED;
        block->opens++;
        *address = block->base;
        return OK;
    }
    char path[64];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%lld/fd/%lld", (long long)handle.pid, (long long)handle.file);
    if (stat(path, &status) || status.st_ino != handle.inode ||
        (uint64_t)status.st_size != whole_pages(handle.length))
        return INVALID_HANDLE;
    if (handle.device != context->device && !gpu_has_access(context->device, handle.device))
        return PEER_ACCESS_UNSUPPORTED;
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0)
        return INVALID_HANDLE;
    *address = device_address(handle.length);
    add(context, IMPORTED, *address, handle.length, file)->origin = handle;
    gpu_counters[IMPORTS]++;
    return OK;
}

int gpu_dmabuf(int *file, uintptr_t address, size_t length) {
    struct block *block = gpu_find(address);
    if (!block || block->kind != DEVICE || address != block->base ||
        length != whole_pages(length) || length > whole_pages(block->length))
        return INVALID_VALUE;
    *file = dup(block->file);
    return OK;
}
