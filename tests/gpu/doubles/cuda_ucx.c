/* The rest of what UCX asks of libcuda, so that the bundle's comparison can run without a GPU. */
#include "cuda.h"
#include <dlfcn.h>

int cuMemcpy(uintptr_t to, uintptr_t from, size_t length);

EXPORT int cuMemcpyHtoD_v2(uintptr_t to, uintptr_t from, size_t length) { return cuMemcpy(to, from, length); }
EXPORT int cuDeviceTotalMem_v2(size_t *bytes, int device) { return *bytes = (size_t)80 << 30, gpu_check_device(device); }
EXPORT int cuDeviceGetUuid_v2(char *uuid, int device) { return memset(uuid, 1 + device, 16), gpu_check_device(device); }
EXPORT int cuMemGetAllocationGranularity(size_t *granule) { return *granule = 2 << 20, OK; }
EXPORT int cuMemGetAllocationPropertiesFromHandle(void) { return NOT_SUPPORTED; }
EXPORT int cuMemRangeGetAttribute(void) { return NOT_SUPPORTED; }
EXPORT int cuStreamAddCallback(void) { return NOT_SUPPORTED; }

/* An H100 on the bus that `gpu_bus_id` gives, with no optional feature. */
EXPORT int cuDeviceGetAttribute(int *value, int name, int device) {
    enum { PCI_BUS_ID = 33, MAJOR_CAPABILITY = 75 };
    *value = name == PCI_BUS_ID ? 0x3b + device : name == MAJOR_CAPABILITY ? 9 : 0;
    return gpu_check_device(device);
}

EXPORT int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *missing) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), name);
    return *missing = !*function, version > 0 && !flags ? OK : INVALID_VALUE;
}
