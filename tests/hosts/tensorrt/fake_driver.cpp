// Stands in for libcuda.so.1: three GPUs whose memory is the host's, and whose kernels do nothing.
// It counts what each is asked for. The test adds the functions that only need to succeed.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static const int capabilities[] = {86, 80, 75};
static thread_local intptr_t contexts[8];  // Each is its device's number, plus 1.
static thread_local int depth;

extern "C" {

int allocations[3], launches[3], live_allocations, live_libraries;

int cuDeviceGetCount(int* count) { return *count = 3, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
  *value = which == 75   ? capabilities[device] / 10
           : which == 76 ? capabilities[device] % 10
                         : 49152;
  return 0;
}
int cuDevicePrimaryCtxRetain(intptr_t* context, int device) { return *context = device + 1, 0; }
int cuCtxGetCurrent(intptr_t* context) { return *context = contexts[depth], 0; }
int cuCtxGetDevice(int* device) { return *device = contexts[depth] - 1, contexts[depth] ? 0 : 201; }
int cuCtxPushCurrent_v2(intptr_t context) { return contexts[++depth] = context, 0; }
int cuCtxPopCurrent_v2(intptr_t*) { return --depth, 0; }
int cuMemHostAlloc(void** data, size_t bytes, unsigned) {
  return *data = malloc(bytes), ++live_allocations, 0;
}
int cuMemAlloc_v2(void** data, size_t bytes) {
  return ++allocations[contexts[depth] - 1], ++live_allocations, posix_memalign(data, 256, bytes);
}
int cuMemFree_v2(void* data) { return free(data), --live_allocations, 0; }
int cuMemFreeHost(void* data) { return cuMemFree_v2(data); }
int cuMemcpyAsync(void* to, const void* from, size_t bytes, void*) {
  return memcpy(to, from, bytes), 0;
}
int cuLibraryLoadData(intptr_t* library) { return *library = ++live_libraries, 0; }
int cuLibraryUnload(void*) { return --live_libraries, 0; }
int cuKernelGetAttribute(int* value) { return *value = 0; }
int cuLaunchKernelEx() { return ++launches[contexts[depth] - 1], 0; }
}
