/* Devices, domains and registered memory. */
#include "fabric.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>

struct fabric *fabric;
struct controls ugni_controls;

void broken(const char *call, const char *text)
{
    fprintf(stderr, "libugni: a rule of %s was broken: %s\n", call, text);
    abort();
}

__attribute__((constructor)) static void join(void)
{
    int file = open(getenv("POLYRAIL_TEST_GNI"), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    RULE(file >= 0 && !flock(file, LOCK_EX) && !ftruncate(file, sizeof *fabric), "no fabric");
    fabric = mmap(NULL, sizeof *fabric, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (!fabric->ready) {
        pthread_mutexattr_t kind;
        pthread_mutexattr_init(&kind);
        pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
        pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
        fabric->ready = !pthread_mutex_init(&fabric->lock, &kind);
    }
    flock(file, LOCK_UN);
    close(file);
    /* Peers play this process's NIC. */
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
}

int lock(void)
{
    if (pthread_mutex_lock(&fabric->lock) == EOWNERDEAD)
        pthread_mutex_consistent(&fabric->lock);
    return 0;
}

void unlock(int *unused)
{
    (void)unused;
    pthread_mutex_unlock(&fabric->lock);
}

bool by_chance(void)
{
    static unsigned seed = 1;
    return rand_r(&seed) % 5 == 0;
}

static bool device_is(const char *name)
{
    return !strcmp(getenv("POLYRAIL_TEST_GNI_DEVICE"), name);
}

bool is_aries(void)
{
    return device_is("aries");
}

gni_return_t GNI_GetNumLocalDevices(int *count)
{
    *count = !device_is("none");
    return *count ? GNI_RC_SUCCESS : GNI_RC_ERROR_RESOURCE;
}

gni_return_t GNI_GetLocalDeviceIds(int room, int *ids)
{
    RULE(room >= 1, "there is no room for the ids");
    return *ids = 0;
}

gni_return_t GNI_GetDeviceType(gni_nic_device_t *type)
{
    *type = is_aries() ? GNI_DEVICE_ARIES : GNI_DEVICE_GEMINI;
    return GNI_RC_SUCCESS;
}

gni_return_t GNI_GetPtag(uint32_t device, uint32_t cookie, uint8_t *tag)
{
    *tag = TAG;
    return device == 0 && cookie == COOKIE ? GNI_RC_SUCCESS : GNI_RC_NO_MATCH;
}

gni_return_t GNI_CdmCreate(uint32_t instance, uint8_t tag, uint32_t cookie, uint32_t modes,
                           gni_cdm_handle_t *domain)
{
    RULE(modes & GNI_CDM_MODE_ERR_NO_KILL, "a failed transaction would kill the process");
    *domain = malloc(sizeof **domain);
    **domain = (struct domain){.instance = instance, .cookie = cookie, .tag = tag};
    return GNI_RC_SUCCESS;
}

static uint32_t *place_of(uint32_t instance)
{
    for (int index = 0; index < DOMAINS; index++)
        if (fabric->instances[index] == instance)
            return &fabric->instances[index];
    return NULL;
}

gni_return_t GNI_CdmAttach(gni_cdm_handle_t domain, uint32_t device, uint32_t *address,
                           gni_nic_handle_t *nic)
{
    LOCKED;
    if (device != 0)
        return GNI_RC_NO_MATCH;
    if (domain->cookie != COOKIE || domain->tag != TAG)
        return GNI_RC_PERMISSION_ERROR;
    if (place_of(domain->instance))
        return GNI_RC_INVALID_STATE;
    if (!place_of(0))
        return GNI_RC_ERROR_RESOURCE;
    *place_of(0) = domain->instance;
    domain->attached = true;
    *address = NIC_ADDRESS;
    *nic = domain;
    return GNI_RC_SUCCESS;
}

gni_return_t GNI_CdmDestroy(gni_cdm_handle_t domain)
{
    LOCKED;
    RULE(domain->children == 0, "its queues or registrations are still there");
    if (domain->attached)
        *place_of(domain->instance) = 0;
    free(domain);
    return GNI_RC_SUCCESS;
}

gni_return_t GNI_SmsgSetMaxRetrans(gni_nic_handle_t nic, uint16_t count)
{
    RULE(nic->attached && count > 0, "no message could be repeated");
    return GNI_RC_SUCCESS;
}

gni_return_t GNI_MemRegister(gni_nic_handle_t nic, uint64_t address, uint64_t length,
                             gni_cq_handle_t queue, uint32_t flags, uint32_t vmdh, gni_mem_handle_t *handle)
{
    LOCKED;
    RULE(flags <= GNI_MEM_READ_ONLY && vmdh == UINT32_MAX, "an unknown kind of registration");
    /* The NIC works by whole pages. */
    uint64_t page = getpagesize(), start = address / page * page;
    uint64_t end = (address + length + page - 1) / page * page;
    if (length == 0 || msync((void *)start, end - start, MS_ASYNC))
        return GNI_RC_INVALID_PARAM;
    int index = 0;
    while (fabric->regions[index].serial)
        if (++index == REGIONS)
            return GNI_RC_ERROR_RESOURCE;
    if (queue && queue->arrivals < 0) {
        while (fabric->arrivals[++queue->arrivals].used)
            RULE(queue->arrivals + 1 < ARRIVAL_QUEUES, "the double has too few queues");
        fabric->arrivals[queue->arrivals] = (struct arrivals){.used = true};
    }
    *handle = (gni_mem_handle_t){index, ++fabric->last_serial};
    fabric->regions[index] = (struct region){
        handle->qword2, start, end, getpid(), queue ? queue->arrivals : -1, flags == GNI_MEM_READWRITE,
    };
    nic->children++;
    ugni_controls.registrations++;
    return GNI_RC_SUCCESS;
}

gni_return_t GNI_MemDeregister(gni_nic_handle_t nic, gni_mem_handle_t *handle)
{
    LOCKED;
    RULE(fabric->regions[handle->qword1].serial == handle->qword2, "it is not registered");
    fabric->regions[handle->qword1].serial = 0;
    nic->children--;
    return GNI_RC_SUCCESS;
}

struct region *region_of(gni_mem_handle_t handle, uint64_t address, uint64_t length)
{
    struct region *region = &fabric->regions[handle.qword1 % REGIONS];
    bool inside = address >= region->start && address <= region->end && length <= region->end - address;
    return handle.qword2 && region->serial == handle.qword2 && inside ? region : NULL;
}

bool reach(gni_mem_handle_t handle, uint64_t address, void *local, uint64_t length, bool write)
{
    struct region *region = region_of(handle, address, length);
    struct iovec here = {local, length}, there = {(void *)address, length};
    if (!region || (write && !region->writable))
        return false;
    return (write ? process_vm_writev : process_vm_readv)(region->pid, &here, 1, &there, 1, 0) ==
           (ssize_t)length;
}

void notify(gni_mem_handle_t handle, uint32_t writer)
{
    int index = fabric->regions[handle.qword1].arrivals;
    RULE(index >= 0, "the peer's memory has no queue for the event");
    struct arrivals *queue = &fabric->arrivals[index];
    if (queue->count == ARRIVALS)
        queue->overran = true;
    else
        queue->writers[(queue->first + queue->count++) % ARRIVALS] = writer;
}
