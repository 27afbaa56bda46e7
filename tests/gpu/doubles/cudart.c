/* As much of CUDA's runtime as `ucx_perftest` uses, over the double of the driver. It has no kernels. */
#include "gpu.h"

int cuInit(unsigned), cuDeviceGetCount(int *), cuDevicePrimaryCtxRetain(void **, int), cuCtxPushCurrent_v2(void *);
int cuMemAlloc_v2(void **, size_t), cuMemAllocManaged(void **, size_t, unsigned), cuMemAllocHost_v2(void **, size_t);
int cuMemFree_v2(void *), cuMemFreeHost(void *), cuMemcpy(void *, const void *, size_t), cuCtxSynchronize(void);

int cudaGetDeviceCount(int *count) { return cuInit(0) ?: cuDeviceGetCount(count); }

int cudaSetDevice(int device) {
    static __thread int chosen = -1;
    void *context;
    if (chosen == device)
        return OK;
    chosen = device;
    return cuInit(0) ?: cuDevicePrimaryCtxRetain(&context, device) ?: cuCtxPushCurrent_v2(context);
}

int cudaMemset(void *to, int byte, size_t length) {
    void *bytes = memset(malloc(length), byte, length);
    int result = cuMemcpy(to, bytes, length);
    return free(bytes), result;
}

int cudaMalloc(void **address, size_t length) { return cuMemAlloc_v2(address, length); }
int cudaMallocManaged(void **address, size_t length, unsigned flags) { return cuMemAllocManaged(address, length, flags); }
int cudaHostAlloc(void **address, size_t length) { return cuMemAllocHost_v2(address, length); }
int cudaHostGetDevicePointer(void **on_device, void *on_host) { return *on_device = on_host, OK; }
int cudaFree(void *address) { return address ? cuMemFree_v2(address) : OK; }
int cudaFreeHost(void *address) { return cuMemFreeHost(address); }
int cudaMemcpy(void *to, const void *from, size_t length) { return cuMemcpy(to, from, length); }
int cudaDeviceSynchronize(void) { return cuCtxSynchronize(); }
int cudaGetLastError(void) { return OK; }
const char *cudaGetErrorString(void) { return "the double of the driver refused"; }
int cudaGetSymbolSize(void) { return NOT_SUPPORTED; }

/* What the compiler adds to a file that has kernels. */
void *__cudaRegisterFatBinary(void *binary) { return binary; }
void __cudaRegisterFatBinaryEnd(void) {}
void __cudaUnregisterFatBinary(void) {}
void __cudaRegisterFunction(void) {}
int __cudaGetKernel(void) { return NOT_SUPPORTED; }
int __cudaLaunchKernel(void) { return NOT_SUPPORTED; }
int __cudaPushCallConfiguration(void) { return NOT_SUPPORTED; }
int __cudaPopCallConfiguration(void) { return NOT_SUPPORTED; }
