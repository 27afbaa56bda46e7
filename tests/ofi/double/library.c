/* The exported functions, and what each provider says of itself. */
#include "double.h"

#include <signal.h>

#define EXPORT __attribute__((visibility("default")))
#define BASIC (FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY)
#define GIGABIT 1000000000ul

static const struct profile profiles[] = {
    {.name = "efa", .device_format = "rdmap%ds0-rdm", .mr_mode = BASIC | FI_MR_LOCAL,
     .mode = FI_CONTEXT2, .key_size = 4, .inject_size = 32, .depth = 256, .speed = 100 * GIGABIT,
     .takes_gpu_memory = true},
    {.name = "cxi", .device_format = "cxi%d", .key_size = 8, .inject_size = 192, .depth = 256,
     .mr_mode = FI_MR_ENDPOINT | FI_MR_ALLOCATED | FI_MR_PROV_KEY, .speed = 200 * GIGABIT,
     .has_descriptor = true, .takes_gpu_memory = true, .realm = "SLINGSHOT_VNIS"},
    {.name = "opx", .device_format = "hfi1_%d", .mode = FI_CONTEXT2, .key_size = 2,
     .inject_size = 16, .depth = 256, .drops_bad_access = true, .realm = "FI_OPX_UUID"},
    {.name = "strict", .device_format = "strict%d", .mode = FI_CONTEXT2, .key_size = 8, .depth = 8,
     .mr_mode = FI_MR_ENDPOINT | FI_MR_LOCAL | FI_MR_RAW | FI_MR_MMU_NOTIFY | FI_MR_VIRT_ADDR,
     .has_descriptor = true, .drops_bad_access = true},
};

const struct profile *profile;
static bool is_initialised;
static struct fid_mem_monitor *monitor;

static void take_signal(int signal)
{
    _exit(signal);
}

/* As the PSM libraries do, which libfabric is often linked with. */
__attribute__((constructor)) static void load(void)
{
    signal(SIGINT, take_signal);
    signal(SIGSEGV, take_signal);
    const char *name = getenv("POLYRAIL_TEST_OFI");
    for (size_t index = 0; name && index < sizeof profiles / sizeof *profiles; index++)
        if (!strcmp(name, profiles[index].name))
            profile = &profiles[index];
}

EXPORT uint32_t fi_version(void)
{
    const char *minor = getenv("POLYRAIL_TEST_OFI_MINOR");
    return minor ? FI_VERSION(1, atoi(minor)) : FI_VERSION(2, 1);
}

EXPORT const char *fi_strerror(int number)
{
    return strerror(number);
}

struct whole {
    struct fi_info info;
    struct fi_tx_attr tx;
    struct fi_rx_attr rx;
    struct fi_ep_attr ep;
    struct fi_domain_attr domain;
    struct fi_fabric_attr fabric;
    struct fid_nic nic;
    struct fi_bus_attr bus;
    struct fi_link_attr link;
    char device[32];
};

EXPORT struct fi_info *fi_dupinfo(const struct fi_info *info)
{
    struct whole *whole = calloc(1, sizeof *whole);
    if (info)
        *whole = *(const struct whole *)info;
    whole->info.next = NULL;
    whole->info.tx_attr = &whole->tx;
    whole->info.rx_attr = &whole->rx;
    whole->info.ep_attr = &whole->ep;
    whole->info.domain_attr = &whole->domain;
    whole->info.fabric_attr = &whole->fabric;
    whole->info.nic = &whole->nic;
    whole->nic.bus_attr = &whole->bus;
    whole->nic.link_attr = &whole->link;
    whole->domain.name = whole->device;
    if (whole->fabric.prov_name)
        whole->fabric.prov_name = strdup(whole->fabric.prov_name);
    return &whole->info;
}

EXPORT void fi_freeinfo(struct fi_info *info)
{
    for (struct fi_info *next; info; info = next) {
        next = info->next;
        free(info->fabric_attr->prov_name);
        free(info);
    }
}

static struct fi_info *describe(const struct fi_info *hints, int index, const char *bus_id,
                                char *fabric)
{
    struct whole *whole = (struct whole *)fi_dupinfo(hints);
    struct fi_pci_attr *pci = &whole->bus.attr.pci;
    sscanf(bus_id, "%hx:%hhx:%hhx.%hhx", &pci->domain_id, &pci->bus_id, &pci->device_id,
           &pci->function_id);
    whole->bus.bus_type = FI_BUS_PCI;
    whole->link = (struct fi_link_attr){.speed = profile->speed, .state = FI_LINK_UP};
    snprintf(whole->device, sizeof whole->device, profile->device_format, index);
    whole->info.mode = profile->mode;
    whole->fabric.name = fabric;
    whole->tx.inject_size = profile->inject_size;
    whole->tx.size = whole->rx.size = profile->depth;
    whole->ep.max_msg_size = LONGEST;
    whole->domain.mr_mode = profile->mr_mode;
    whole->domain.mr_key_size = profile->key_size;
    return &whole->info;
}

EXPORT int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
                      const struct fi_info *hints, struct fi_info **info)
{
    RULE(version <= fi_version() && !node && !service && !flags, "fi_getinfo's arguments");
    is_initialised = true;
    *info = NULL;
    if (!profile || strcmp(hints->fabric_attr->prov_name, profile->name))
        return -FI_ENODATA;
    uint64_t caps = FI_MSG | FI_RMA | (profile->takes_gpu_memory ? FI_HMEM : 0);
    if (hints->caps & ~caps || profile->mode & ~hints->mode || hints->ep_attr->type != FI_EP_RDM ||
        profile->mr_mode & ~hints->domain_attr->mr_mode || hints->tx_attr->msg_order ||
        hints->domain_attr->threading != FI_THREAD_DOMAIN)
        return -FI_ENODATA;

    const char *devices = getenv("POLYRAIL_TEST_OFI_DEVICES") ?: "0000:41:00.0";
    for (int is_direct = !strcmp(profile->name, "efa"); is_direct >= 0; is_direct--) {
        int index = 0;
        for (const char *at = devices; at; at = strchr(at, ',') ? strchr(at, ',') + 1 : NULL) {
            *info = describe(hints, index++, at, is_direct ? "efa-direct" : "fabric");
            info = &(*info)->next;
        }
    }
    return 0;
}

static int close_fabric(struct fid *fid)
{
    free(fid);
    return 0;
}

EXPORT int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **made, void *)
{
    static struct fi_ops base = {.size = sizeof base, .close = close_fabric};
    static struct fi_ops_fabric calls = {sizeof calls, .domain = open_domain, .trywait = try_wait};
    RULE(strcmp(attributes->name, "efa-direct"), "efa-direct needs each initiator in its table");
    *made = calloc(1, sizeof **made);
    **made = (struct fid_fabric){.fid.ops = &base, .ops = &calls};
    return 0;
}

static int import_monitor(struct fid *, struct fid *imported, uint64_t)
{
    RULE(is_initialised, "initialisation would replace the imported monitor");
    RULE(imported->fclass == FI_CLASS_MEM_MONITOR && !monitor, "one monitor may be imported");
    monitor = (struct fid_mem_monitor *)imported;
    return 0;
}

/* Whether the cache would neither patch the C library nor keep the program's memory. */
bool has_monitor(void)
{
    return monitor && !monitor->export_ops->start(monitor) &&
           monitor->export_ops->subscribe(monitor, &monitor, 1) < 0;
}

EXPORT int fi_open(uint32_t, const char *name, void *, size_t, uint64_t, struct fid **made, void *)
{
    static struct fi_ops calls = {.size = sizeof calls, .bind = import_monitor};
    static struct fid cache = {.ops = &calls};
    *made = &cache;
    return strcmp(name, "mr_cache") ? -FI_ENOSYS : 0;
}
