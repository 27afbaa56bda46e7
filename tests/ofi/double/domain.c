/* Domains and registered memory. */
#include "double.h"

#include <dlfcn.h>
#include <sys/mman.h>

/* From libfabric 1.20. */
#define DMABUF (1ULL << 40)
struct dmabuf {
    int fd;
    uint64_t offset;
    size_t length;
    char *base;
};

/* A raw key is the key twice, and maps to a number that only the initiator understands. */
#define MAPPED 0x5a5a5a5a5a5a5a5aull

struct domain *enter(struct domain *domain)
{
    RULE(!atomic_exchange(&domain->is_entered, true), "two threads are in one domain");
    return domain;
}

void leave(struct domain **domain)
{
    atomic_store(&(*domain)->is_entered, false);
}

static int close_region(struct fid *fid)
{
    struct region *region = (struct region *)fid, **link = &region->domain->regions;
    ENTER(region->domain);
    while (*link != region)
        link = &(*link)->next;
    *link = region->next;
    region->is_closed = true;
    if (region->bytes != region->start)
        munmap(region->bytes, region->length);
    region->domain->children--;
    if (region->endpoint)
        region->endpoint->regions--;
    return 0;
}

static int bind_region(struct fid *fid, struct fid *endpoint, uint64_t flags)
{
    struct region *region = (struct region *)fid;
    ENTER(region->domain);
    RULE(profile->mr_mode & FI_MR_ENDPOINT && !region->endpoint && !flags, "a needless fi_mr_bind");
    region->endpoint = (struct endpoint *)endpoint;
    RULE(region->endpoint->domain == region->domain, "a region is bound across domains");
    region->endpoint->regions++;
    return 0;
}

static int control_region(struct fid *fid, int command, void *argument)
{
    struct region *region = (struct region *)fid;
    ENTER(region->domain);
    if (command == FI_ENABLE) {
        RULE(region->endpoint, "a region is enabled before it is bound");
        region->is_enabled = true;
        region->fid.key = profile->mr_mode & FI_MR_RAW ? FI_KEY_NOTAVAIL : region->key;
        return 0;
    }
    struct fi_mr_raw_attr *raw = argument;
    RULE(command == FI_GET_RAW_MR && region->is_enabled && *raw->key_size >= 16, "fi_mr_raw_attr");
    *raw->base_addr = (uintptr_t)region->start;
    memcpy(mempcpy(raw->raw_key, &region->key, 8), &region->key, 8);
    *raw->key_size = 16;
    return 0;
}

/* A GPU's memory must be declared as such, with its number, as the driver sees it. */
static void check_owner(struct domain *domain, const struct fi_mr_attr *attributes, char *start)
{
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    int (*query)(void *, int, void *) = driver ? dlsym(driver, "cuPointerGetAttribute") : NULL;
    int ordinal = -1;
    bool is_gpu = query && !query(&ordinal, 9, start) && ordinal >= 0;
    RULE(attributes->iface == (is_gpu ? FI_HMEM_CUDA : FI_HMEM_SYSTEM), "the wrong kind of memory");
    RULE(!is_gpu || (domain->takes_gpu_memory && attributes->device.cuda == ordinal),
         "GPU memory needs FI_HMEM and the GPU's number");
}

/* The dma-buf of the GPU drivers' doubles is a mark, then a file with an offset and a length. */
static char *map_dmabuf(const struct dmabuf *dmabuf)
{
    uint64_t run[3];
    RULE(fi_version() >= FI_VERSION(1, 20) && pread(dmabuf->fd, run, sizeof run, 8) == sizeof run,
         "a bad dma-buf");
    char *bytes = mmap(NULL, dmabuf->length, PROT_READ | PROT_WRITE, MAP_SHARED, run[0],
                       run[1] + dmabuf->offset);
    RULE(bytes != MAP_FAILED, "the double takes only a dma-buf's whole pages");
    return bytes;
}

static int register_region(struct fid *fid, const struct fi_mr_attr *attributes, uint64_t flags,
                           struct fid_mr **made)
{
    static struct fi_ops calls = {sizeof calls, .close = close_region, .bind = bind_region,
                                  .control = control_region};
    static atomic_uint last_key;
    struct domain *domain = (struct domain *)fid;
    ENTER(domain);
    RULE(attributes->iov_count == 1 && !attributes->offset && !(flags & ~DMABUF), "fi_mr_regattr");
    struct iovec span = *attributes->mr_iov;
    const struct dmabuf *dmabuf = flags & DMABUF ? (const void *)attributes->mr_iov : NULL;
    if (dmabuf)
        span = (struct iovec){dmabuf->base + dmabuf->offset, dmabuf->length};
    check_owner(domain, attributes, span.iov_base);
    if (attributes->iface != FI_HMEM_SYSTEM && !dmabuf)
        return -FI_EOPNOTSUPP;
    uint64_t key = profile->mr_mode & FI_MR_PROV_KEY ? ++last_key : attributes->requested_key;
    RULE(profile->key_size == 8 || !(key >> 8 * profile->key_size), "the key is too long");
    for (struct region *other = domain->regions; other; other = other->next)
        if (other->key == key)
            return -FI_ENOKEY;

    struct region *region = malloc(sizeof *region);
    bool is_ready = !(profile->mr_mode & FI_MR_ENDPOINT);
    *region = (struct region){
        .fid = {.fid.ops = &calls, .mem_desc = region, .key = is_ready ? key : FI_KEY_NOTAVAIL},
        .domain = domain, .next = domain->regions, .start = span.iov_base, .length = span.iov_len,
        .bytes = dmabuf ? map_dmabuf(dmabuf) : span.iov_base,
        .access = attributes->access, .key = key, .is_enabled = is_ready};
    domain->regions = region;
    domain->children++;
    *made = &region->fid;
    return 0;
}

static bool serves(struct region *region, struct endpoint *endpoint, uint64_t skip, size_t length,
                   uint64_t right)
{
    return region->is_enabled && !region->is_closed && region->domain == endpoint->domain &&
           region->access & right && skip <= region->length && length <= region->length - skip;
}

char *reach(struct endpoint *endpoint, uint64_t key, uint64_t offset, size_t length, uint64_t right)
{
    key ^= profile->mr_mode & FI_MR_RAW ? MAPPED : 0;
    for (struct region *region = endpoint->domain->regions; region; region = region->next) {
        uint64_t skip = offset - (profile->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)region->start : 0);
        if (region->key == key && serves(region, endpoint, skip, length, right) &&
            (!region->endpoint || region->endpoint == endpoint)) {
            static atomic_flag is_told;
            if (region->bytes != region->start && !atomic_flag_test_and_set(&is_told))
                fputs("libfabric double: a peer reached a GPU's memory\n", stderr);
            return region->bytes + skip;
        }
    }
    return NULL;
}

char *reach_local(struct endpoint *endpoint, struct region *region, char *data, size_t length,
                  uint64_t right)
{
    bool is_needed = profile->mr_mode & FI_MR_LOCAL;
    RULE(region || !is_needed, "local memory is not registered");
    if (!region)
        return data;
    RULE(serves(region, endpoint, data - region->start, length, right),
         "the local region is closed, too short or lacks the right");
    RULE(!is_needed || !region->endpoint || region->endpoint == endpoint,
         "the local region is bound to another endpoint");
    return region->bytes + (data - region->start);
}

static int control_domain(struct fid *fid, int command, void *argument)
{
    struct domain *domain = (struct domain *)fid;
    ENTER(domain);
    RULE(profile->mr_mode & FI_MR_RAW, "keys are not raw");
    if (command == FI_UNMAP_KEY) {
        RULE(domain->mapped_keys-- > 0, "a key is unmapped twice");
        return 0;
    }
    struct fi_mr_map_raw *raw = argument;
    if (raw->key_size != 16 || memcmp(raw->raw_key, raw->raw_key + 8, 8))
        return -FI_EINVAL;
    memcpy(raw->key, raw->raw_key, 8);
    *raw->key ^= MAPPED;
    domain->mapped_keys++;
    return 0;
}

static int close_domain(struct fid *fid)
{
    struct domain *domain = enter((struct domain *)fid);
    RULE(!domain->children && !domain->mapped_keys, "a domain is closed while it is in use");
    free(domain);
    return 0;
}

static int no_extensions(struct fid *, const char *, uint64_t, void **, void *)
{
    return -FI_EINVAL;
}

int open_domain(struct fid_fabric *, struct fi_info *info, struct fid_domain **made, void *)
{
    static struct fi_ops base = {sizeof base, .close = close_domain, .control = control_domain,
                                 .ops_open = no_extensions};
    static struct fi_ops_domain calls = {sizeof calls, .av_open = open_table, .cq_open = open_queue,
                                         .endpoint = open_endpoint};
    static struct fi_ops_mr memory = {sizeof memory, .regattr = register_region};
    RULE(has_monitor(), "the registration cache would patch the C library");
    if (profile->realm && !getenv(profile->realm))
        return -FI_ENOSYS;
    struct domain *domain = calloc(1, sizeof *domain);
    domain->fid = (struct fid_domain){.fid.ops = &base, .ops = &calls, .mr = &memory};
    domain->takes_gpu_memory = info->caps & FI_HMEM;
    *made = &domain->fid;
    return 0;
}
