/* The virtual memory and stream-ordered pools of libcuda's double. They belong to no context. */
#include "cuda.h"
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

static const size_t GRANULE = 2 << 20;

struct location { int type, id; };
struct properties { int type; unsigned types; struct location location; };
struct access { struct location location; int flags; };

static struct shareable *create(unsigned types, int file, int device, size_t length, bool imported) {
    struct shareable *made = malloc(sizeof *made);
    *made = (struct shareable){gpu_new_id(), types, file, device, 1, length, imported, imported, false};
    gpu_counters[LIVE_OBJECTS]++;
    gpu_counters[IMPORTS] += imported;
    return made;
}

static int release(struct shareable *it) {
    if (--it->references > 0)
        return OK;
    if (it->imported || !it->length)
        close(it->file);
    else
        gpu_free_memory(it->file, it->length);
    gpu_counters[LIVE_OBJECTS]--;
    return free(it), OK;
}

static int export(void *handle, struct shareable *it, unsigned type, unsigned long long flags) {
    gpu_counters[SHARING_CALLS]++;
    if (flags || it->imported || !(it->types & type))
        return INVALID_VALUE;
    it->exported = true;
    if (type == BY_FABRIC)
        return gpu_name_file(handle, it->file, it->length, it->device);
    /* As with the real ones, the descriptor is left open on exec. */
    return *(int *)handle = dup(it->file), OK;
}

/* A descriptor comes as the pointer's value, and stays the caller's. */
static int import(struct shareable **it, void *handle, unsigned type) {
    int file = -1;
    struct stat status;
    gpu_counters[SHARING_CALLS]++;
    if (type == BY_FABRIC)
        TRY(gpu_open_file(*(ipc_handle *)handle, &file));
    if (type == BY_FILE)
        file = fcntl((int)(uintptr_t)handle, F_DUPFD_CLOEXEC, 0);
    if (fstat(file, &status))
        return INVALID_VALUE;
    return *it = create(type, file, 0, status.st_size, true), OK;
}

static int check(const struct properties *properties) {
    return properties->type != 1 || properties->location.type != 1 ? INVALID_VALUE : gpu_check_device(properties->location.id);
}

static int check_access(const struct access *access, size_t count) {
    return count != 1 || access->location.type != 1 || access->flags != 3 ? INVALID_VALUE : gpu_check_device(access->location.id);
}

EXPORT int cuMemAddressReserve(uintptr_t *address, size_t length, size_t alignment, uintptr_t hint, unsigned long long flags) {
    STARTED;
    return !length || length % GRANULE || alignment || hint || flags ? INVALID_VALUE : gpu_reserve(length, address);
}

EXPORT int cuMemCreate(struct shareable **it, size_t length, const struct properties *properties, unsigned long long flags) {
    STARTED;
    int file;
    TRY(!length || length % GRANULE || flags ? INVALID_VALUE : check(properties) ?: gpu_create_memory(length, &file));
    return *it = create(properties->types, file, properties->location.id, length, false), OK;
}

EXPORT int cuMemMap(uintptr_t address, size_t length, size_t offset, struct shareable *it, unsigned long long flags) {
    STARTED;
    struct block *reserved = gpu_reservation(address);
    if (!reserved || length > reserved->base + reserved->length - address || length != it->length || offset || flags ||
        gpu_find(address) || gpu_find(address + length - 1))
        return INVALID_VALUE;
    struct block *block = gpu_add(it->device, VIRTUAL, address, length, it->file);
    block->parent = it;
    block->closed = true;
    return it->references++, OK;
}

/* Opens or unmaps a range, which must be made of whole mappings. */
static int each_mapping(uintptr_t address, size_t length, bool unmap) {
    for (uintptr_t end = address + length; address < end;) {
        struct block *block = gpu_find(address);
        if (!block || block->kind != VIRTUAL || block->base != address || block->length > end - address)
            return INVALID_VALUE;
        struct shareable *it = block->parent;
        address += block->length;
        block->closed = false;
        if (unmap)
            gpu_discard(block), release(it);
    }
    return OK;
}

EXPORT int cuMemSetAccess(uintptr_t address, size_t length, const struct access *access, size_t count) {
    STARTED;
    return check_access(access, count) ?: each_mapping(address, length, false);
}

EXPORT int cuMemRetainAllocationHandle(struct shareable **it, uintptr_t address) {
    STARTED;
    struct block *block = gpu_find(address);
    return block && block->kind == VIRTUAL ? ((*it = block->parent)->references++, OK) : INVALID_VALUE;
}

EXPORT int cuMemUnmap(uintptr_t address, size_t length) { STARTED; return gpu_unsafe_call() ?: each_mapping(address, length, true); }
EXPORT int cuMemAddressFree(uintptr_t address, size_t length) { STARTED; return gpu_unreserve(address, length); }
EXPORT int cuMemRelease(struct shareable *it) { STARTED; return release(it); }
EXPORT int cuMemExportToShareableHandle(void *handle, struct shareable *it, unsigned type, unsigned long long flags) { STARTED; return export(handle, it, type, flags); }
EXPORT int cuMemImportFromShareableHandle(struct shareable **it, void *handle, unsigned type) { STARTED; return import(it, handle, type); }

/* A pool's file is empty, and only names it. */
EXPORT int cuMemPoolCreate(struct shareable **pool, const struct properties *properties) {
    STARTED;
    TRY(check(properties));
    return *pool = create(properties->types, memfd_create("pool double", MFD_CLOEXEC), properties->location.id, 0, false), OK;
}

static int allocate(uintptr_t *address, size_t length, struct shareable *pool, struct stream *stream) {
    TRY(!stream || pool->imported ? INVALID_VALUE : gpu_allocate(current(), POOLED, length, address));
    return gpu_find(*address)->parent = pool, OK;
}

EXPORT int cuMemAllocFromPoolAsync(uintptr_t *address, size_t length, struct shareable *pool, struct stream *stream) {
    IN_CONTEXT;
    return allocate(address, length, pool, stream);
}

/* The default pool allows no handle. */
EXPORT int cuMemAllocAsync(uintptr_t *address, size_t length, struct stream *stream) {
    static struct shareable pool = {.id = UINT64_MAX};
    IN_CONTEXT;
    return allocate(address, length, &pool, stream);
}

static uint64_t name_of(struct shareable *pool) {
    struct stat status;
    return fstat(pool->file, &status) ? 0 : status.st_ino;
}

/* The pool itself must have been exported first. */
EXPORT int cuMemPoolExportPointer(ipc_handle *data, uintptr_t address) {
    STARTED;
    TRY(gpu_export(data, address, POOLED));
    struct shareable *pool = gpu_find(address)->parent;
    return pool->exported ? (data->pool = name_of(pool), OK) : INVALID_VALUE;
}

EXPORT int cuMemPoolImportPointer(uintptr_t *address, struct shareable *pool, ipc_handle *data) {
    IN_CONTEXT;
    TRY(pool->imported && data->pool == name_of(pool) ? gpu_import(current(), *data, false, address) : INVALID_VALUE);
    struct block *block = gpu_find(*address);
    return block->parent = pool, block->context = NULL, block->closed = pool->closed, OK;
}

EXPORT int cuMemPoolSetAccess(struct shareable *pool, const struct access *access, size_t count) {
    STARTED;
    return check_access(access, count) ?: (pool->closed = false, OK);
}

EXPORT int cuMemPoolDestroy(struct shareable *pool) { STARTED; return release(pool); }
EXPORT int cuMemPoolExportToShareableHandle(void *handle, struct shareable *pool, unsigned type, unsigned long long flags) { STARTED; return export(handle, pool, type, flags); }
EXPORT int cuMemPoolImportFromShareableHandle(struct shareable **pool, void *handle, unsigned type, unsigned long long flags) { STARTED; return flags ? INVALID_VALUE : import(pool, handle, type); }
