// Stands in for libcuda.so.1: three GPUs whose memory is the host's, and whose kernels do nothing.
// It counts what each is asked for. fake_driver.py adds the functions that only need to succeed.
//
// As in the real one, a context takes its memory, streams and events with it, and the next context
// gets the same handle and addresses. Whatever touches a dead one ends the process.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

namespace {

constexpr int invalid_context = 201, context_is_destroyed = 709;

struct Context {
  int device;
  uint64_t id;  // 0 while it does not exist.
} contexts[8];  // The primary ones first.
thread_local Context* stack[8];
thread_local int depth;
uint64_t last_id;

// Streams and events are blocks too.
constexpr int block_count = 256;
constexpr size_t block_bytes = 2 << 20;
struct Block {
  Context* owner;
  uint64_t id;
} blocks[block_count];
char* const memory = (char*)mmap(nullptr, block_count * block_bytes, PROT_NONE,
                                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

void require(bool holds, const char* problem) {
  if (!holds) fprintf(stderr, "fake driver: %s\n", problem), abort();
}

Context& current() {
  require(stack[depth] && stack[depth]->id, "no living context is current");
  return *stack[depth];
}

Block* block_at(const void* address) {
  const size_t index = (uintptr_t(address) - uintptr_t(memory)) / block_bytes;
  return index < block_count ? &blocks[index] : nullptr;
}

int require_own(const void* address) {
  const Block* block = block_at(address);
  require(!block || block->owner == &current(), "it is not the current context's");
  return 0;
}

}  // namespace

extern "C" {

int allocations[3], launches[3], live_allocations, live_libraries;
int capabilities[] = {86, 80, 75}, other_attributes = 49152;
void (*on_launch)(const void* config, const void* image, void** parameters);
void (*on_wait)();
int64_t copied_bytes;

static int take(void** address) {
  Block* block = blocks;
  while (block->owner) ++block;
  *block = {&current(), ++last_id};
  *address = memory + (block - blocks) * block_bytes;
  return ++live_allocations, mprotect(*address, block_bytes, PROT_READ | PROT_WRITE);
}
static int give_back(void* address) {
  require(block_at(address) && block_at(address)->owner, "it is freed twice");
  *block_at(address) = {};
  return --live_allocations, mprotect(address, block_bytes, PROT_NONE);
}
static int end(Context* context) {
  for (Block& block : blocks)
    if (block.owner == context) give_back(memory + (&block - blocks) * block_bytes);
  return context->id = 0;
}

int cuDeviceGetCount(int* count) { return *count = 3, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
  *value = which == 75   ? capabilities[device] / 10
           : which == 76 ? capabilities[device] % 10
                         : other_attributes;
  return 0;
}
int cuMemGetInfo_v2(uint64_t* free, uint64_t* total) { return *free = *total = block_bytes, 0; }

int cuDevicePrimaryCtxRetain(Context** context, int device) {
  if (!(*context = &contexts[device])->id) **context = {device, ++last_id};
  return 0;
}
int cuDevicePrimaryCtxReset_v2(int device) { return end(&contexts[device]); }
int cuCtxPushCurrent_v2(Context* context) { return stack[++depth] = context, 0; }
int cuCtxPopCurrent_v2(Context**) { return --depth, 0; }
int cuCtxCreate_v2(Context** context, unsigned, int device) {
  for (*context = contexts + 3; (*context)->id;) ++*context;
  **context = {device, ++last_id};
  return cuCtxPushCurrent_v2(*context);
}
int cuCtxDestroy_v2(Context* context) { return depth -= stack[depth] == context, end(context); }
int cuCtxGetCurrent(Context** context) { return *context = stack[depth], 0; }
int cuCtxGetId(Context* context, uint64_t* id) {
  if (!context && !(context = stack[depth])) return invalid_context;
  require(context->id || context < contexts + 3, "the handle of a destroyed context is used");
  return (*id = context->id) ? 0 : context_is_destroyed;
}
int cuCtxGetDevice(int* device) {
  uint64_t id;
  const int result = cuCtxGetId(nullptr, &id);
  return result ? result : (*device = current().device, 0);
}

int cuMemHostAlloc(void** data, size_t, unsigned) { return take(data); }
int cuMemAlloc_v2(void** data, size_t) { return ++allocations[current().device], take(data); }
int cuMemFree_v2(void* data) { return require_own(data), give_back(data); }
int cuMemFreeHost(void* data) { return give_back(data); }
int cuPointerGetAttributes(unsigned, int*, uint64_t** ids, void* address) {
  return **ids = block_at(address) ? block_at(address)->id : 0, 0;
}
int cuMemcpyAsync(void* to, const void* from, size_t bytes, void* stream) {
  copied_bytes += bytes;
  return require_own(to), require_own(from), require_own(stream), memcpy(to, from, bytes), 0;
}
int cuStreamCreate(void** stream) { return take(stream); }
int cuStreamDestroy_v2(void* stream) { return cuMemFree_v2(stream); }
int cuStreamGetId(void* stream, uint64_t* id) { return *id = stream ? block_at(stream)->id : 1, 0; }
int cuEventCreate(void** event) { return take(event); }
int cuEventDestroy_v2(void* event) { return cuMemFree_v2(event); }
int cuEventRecord(void* event, void* stream) { return require_own(event), require_own(stream); }
int cuStreamSynchronize(void*) {
  if (on_wait) on_wait();
  return 0;
}
int cuEventSynchronize(void* event) { return require_own(event), cuStreamSynchronize(nullptr); }

int cuGetExportTable() { return 1; }  // NVRTC asks, and then does without its cache.
// The handle of a library, and of each kernel in it, is the address of its image.
int cuLibraryLoadData(void** library, void* image) { return *library = image, ++live_libraries, 0; }
int cuLibraryGetKernel(void** kernel, void* library) { return *kernel = library, 0; }
int cuLibraryUnload(void*) { return --live_libraries, 0; }
int cuKernelGetAttribute(int* value) { return *value = 0; }
int cuLaunchKernelEx(const void* config, const void* kernel, void** parameters) {
  if (on_launch) on_launch(config, kernel, parameters);
  return ++launches[current().device], 0;
}
}
