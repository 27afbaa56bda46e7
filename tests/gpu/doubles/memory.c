/* The model's devices and memory. */
#include "gpu.h"
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

static const size_t ARENA = (size_t)1 << 40, CAPACITY = (size_t)80 << 30, POISONED = 8 << 20;

/* Whoever has physical memory open or mapped holds a lock on one of these bytes of its file. */
enum { OWNER_LOCK, IMPORTER_LOCK };

/* Memory that was freed, and that others may still hold. */
static struct ghost {
    struct ghost *next;
    int file;
    size_t length;
} *ghosts;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct block *blocks, *reservations;
/* The CPU can never touch the first. The bytes of each address there are at its place in the second. */
static uintptr_t arena, shadow;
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

void gpu_wait(pthread_cond_t *condition) { pthread_cond_wait(condition, &mutex); }

uint64_t gpu_new_id(void) { return ++last_id; }

EXPORT uint64_t double_counter(int which) {
    LOCKED;
    gpu_counters[CALLS]--;
    return gpu_counters[which];
}

void gpu_die(const char *why) {
    fprintf(stderr, "GPU double: %s\n", why);
    abort();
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

static struct block *overlapping(struct block *block, uintptr_t address, size_t length) {
    while (block && (block->base >= address + length || address >= block->base + block->length))
        block = block->next;
    return block;
}

struct block *gpu_find(uintptr_t address) { return overlapping(blocks, address, 1); }

struct block *gpu_reservation(uintptr_t address) { return overlapping(reservations, address, 1); }

static uintptr_t untouchable(uintptr_t address, size_t length) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
    return (uintptr_t)mmap((void *)address, length, PROT_NONE, flags, -1, 0);
}

/* The lowest free addresses. */
static uintptr_t device_address(size_t length) {
    if (!arena)
        arena = untouchable(0, ARENA), shadow = untouchable(0, ARENA);
    uintptr_t address = arena;
    length = whole_pages(length);
    for (struct block *taken; (taken = overlapping(reservations, address, length) ?: overlapping(blocks, address, length));)
        address = taken->base + whole_pages(taken->length);
    if (address + length > arena + ARENA)
        gpu_die("its address space is full");
    return address;
}

static int reopen(int pid, int file) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, file);
    return open(path, O_RDWR | O_CLOEXEC);
}

static void hold(int file, int byte) {
    fcntl(file, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK, .l_start = byte, .l_len = 1});
}

static bool is_held(int file, int from_byte) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = from_byte};
    return fcntl(file, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

size_t gpu_free_bytes(void) {
    for (struct ghost **link = &ghosts, *ghost; (ghost = *link);) {
        if (is_held(ghost->file, OWNER_LOCK)) {
            link = &ghost->next;
            continue;
        }
        *link = ghost->next;
        used -= ghost->length;
        close(ghost->file);
        free(ghost);
    }
    return CAPACITY - used;
}

int gpu_create_memory(size_t length, int *file) {
    if (length > gpu_free_bytes())
        return OUT_OF_MEMORY;
    *file = memfd_create("gpu double", MFD_CLOEXEC);
    if (*file < 0 || ftruncate(*file, whole_pages(length)))
        return OUT_OF_MEMORY;
    hold(*file, OWNER_LOCK);
    used += length;
    return OK;
}

void gpu_free_memory(int file, size_t length) {
    struct ghost *ghost = malloc(sizeof *ghost);
    *ghost = (struct ghost){ghosts, reopen(getpid(), file), length};
    ghosts = ghost;
    close(file);
}

int gpu_reserve(size_t length, uintptr_t *address) {
    struct block *block = malloc(sizeof *block);
    *address = device_address(length);
    *block = (struct block){.next = reservations, .kind = RESERVED, .base = *address, .length = length};
    reservations = block;
    gpu_counters[LIVE_OBJECTS]++;
    return OK;
}

static void forget(struct block **link, struct block *block) {
    while (*link != block)
        link = &(*link)->next;
    *link = block->next;
    gpu_counters[LIVE_OBJECTS]--;
    free(block);
}

int gpu_unreserve(uintptr_t address, size_t length) {
    struct block *block = gpu_reservation(address);
    if (!block || block->base != address || block->length != length || overlapping(blocks, address, length))
        return INVALID_VALUE;
    return forget(&reservations, block), OK;
}

struct block *gpu_add(int device, enum kind kind, uintptr_t base, size_t length, int file) {
    struct block *block = malloc(sizeof *block);
    char *bytes = (char *)base;
    if (file >= 0)
        bytes = mmap((void *)(base - arena + shadow), length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
    *block = (struct block){.next = blocks, .kind = kind, .base = base, .length = length,
                            .bytes = bytes, .file = file, .device = device, .opens = 1, .id = ++last_id};
    gpu_counters[LIVE_OBJECTS]++;
    return blocks = block;
}

void gpu_discard(struct block *block) {
    if (block->kind == POOLED && is_held(block->file, IMPORTER_LOCK))
        gpu_die("pooled memory was freed before another process had freed its import");
    if (block->file >= 0)
        untouchable((uintptr_t)block->bytes, block->length);
    if (block->kind == MANAGED || block->kind == HOST)
        munmap(block->bytes, block->length);
    else if (block->kind == IMPORTED)
        close(block->file);
    else if (block->kind != PINNED && block->kind != VIRTUAL)
        gpu_free_memory(block->file, block->length);
    forget(&blocks, block);
}

void gpu_start_context(struct context *context, int device) {
    *context = (struct context){.device = device, .id = ++last_id};
    gpu_counters[CONTEXTS]++;
}

void gpu_end_context(struct context *context) {
    gpu_drain(context);
    for (struct block *block = blocks, *next; block; block = next) {
        next = block->next;
        if (block->context == context)
            gpu_discard(block);
    }
    context->id = 0;
}

int gpu_allocate(struct context *context, enum kind kind, size_t length, uintptr_t *address) {
    if (length == 0)
        return INVALID_VALUE;
    if (length > CAPACITY)
        return OUT_OF_MEMORY;
    int file = -1;
    if (kind == MANAGED || kind == HOST) {
        int sharing = kind == HOST ? MAP_SHARED : MAP_PRIVATE;
        *address = (uintptr_t)mmap(0, length, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    } else {
        TRY(gpu_create_memory(length, &file));
        *address = device_address(length);
    }
    struct block *block = gpu_add(context->device, kind, *address, length, file);
    block->context = kind == POOLED ? NULL : context;
    /* Drivers promise no content. */
    memset(block->bytes, 0xa5, length < POISONED ? length : POISONED);
    return OK;
}

int gpu_pin(struct context *context, uintptr_t address, size_t length) {
    if (!address || !length)
        return INVALID_VALUE;
    if (overlapping(blocks, address, length))
        return ALREADY_REGISTERED;
    gpu_add(context->device, PINNED, address, length, -1)->context = context;
    return OK;
}

int gpu_release(uintptr_t address, unsigned kinds) {
    struct block *block = gpu_find(address);
    if (!block || block->base != address || !(kinds & 1u << block->kind))
        return kinds == 1u << PINNED ? NOT_REGISTERED : INVALID_VALUE;
    if (--block->opens == 0)
        gpu_discard(block);
    return OK;
}

int gpu_name_file(ipc_handle *handle, int file, size_t length, int device) {
    struct stat status;
    if (fstat(file, &status))
        return INVALID_VALUE;
    *handle = (ipc_handle){getpid(), file, device, 0, status.st_ino, length, 0, 0, {0}};
    return OK;
}

int gpu_open_file(ipc_handle handle, int *file) {
    char path[64];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.pid, handle.file);
    if (stat(path, &status) || status.st_ino != handle.inode ||
        (uint64_t)status.st_size != whole_pages(handle.length) || (*file = reopen(handle.pid, handle.file)) < 0)
        return INVALID_HANDLE;
    return hold(*file, IMPORTER_LOCK), OK;
}

int gpu_export(ipc_handle *handle, uintptr_t address, enum kind kind) {
    struct block *block = gpu_find(address);
    gpu_counters[SHARING_CALLS]++;
    if (!block || block->kind != kind || block->base != address)
        return INVALID_VALUE;
    TRY(gpu_name_file(handle, block->file, block->length, block->device));
    return handle->base = address, OK;
}

int gpu_import(struct context *context, ipc_handle handle, bool exclusive, uintptr_t *address) {
    gpu_counters[SHARING_CALLS]++;
    if (handle.pid == getpid())
        return INVALID_CONTEXT;
    for (struct block *block = blocks; block && exclusive; block = block->next) {
        ipc_handle *known = &block->origin;
        if (known->pid != handle.pid || known->base != handle.base || block->context != context)
            continue;
        if (known->inode != handle.inode)
            return ALREADY_MAPPED;
        block->opens++;
        *address = block->base;
        return OK;
    }
    if (handle.device != context->device && !gpu_has_access(context->device, handle.device))
        return PEER_ACCESS_UNSUPPORTED;
    int file;
    TRY(gpu_open_file(handle, &file));
    *address = device_address(handle.length);
    struct block *block = gpu_add(context->device, IMPORTED, *address, handle.length, file);
    block->context = context;
    block->origin = handle;
    /* A pool counts as one import, whatever is taken from it. */
    gpu_counters[IMPORTS] += !handle.pool;
    return OK;
}

/* The file of a dma-buf lists its pieces for the simulated NIC, which maps them at once: after a
 * mark, each one's descriptor, offset and length, and then zeros. */
int gpu_dmabuf(int *file, uintptr_t address, size_t length) {
    struct block *first = gpu_find(address);
    if (!first || !length || address != whole_pages(address) || length != whole_pages(length))
        return INVALID_VALUE;
    *file = memfd_create("dma-buf double", 0);
    bool sound = write(*file, "gpu runs", 8) == 8;
    for (uintptr_t end = address + length; sound && address < end;) {
        struct block *block = gpu_find(address);
        sound = block && block->kind <= FOREIGN &&
                (block == first || (block->kind == VIRTUAL && first->kind == VIRTUAL));
        if (!sound)
            break;
        uintptr_t last = block->base + whole_pages(block->length);
        uint64_t run[3] = {block->file, address - block->base, (last < end ? last : end) - address};
        sound = write(*file, run, sizeof run) == sizeof run;
        address += run[2];
    }
    if (sound && ftruncate(*file, length) == 0)
        return OK;
    return close(*file), INVALID_VALUE;
}
