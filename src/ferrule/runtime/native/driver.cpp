#include "driver.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

namespace fr {

Driver driver;

namespace {

enum { out_of_memory = 2, not_initialized = 3, no_device = 100 };
enum { multiprocessor_count = 16, major_version = 75, minor_version = 76, shared_optin = 97 };

pthread_once_t started = PTHREAD_ONCE_INIT;
char start_problem[512];
int count;
Gpu gpus[max_gpus];
Handle primary_contexts[max_gpus];

constexpr char fork_problem[] =
    "CUDA was in use before this process was forked, and cannot be used in the child. "
    "Start workers with the 'spawn' method, or fork before touching the GPU";

int load_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library)
    return fail(FERRULE_DEVICE_FAILED,
                "cuda needs NVIDIA's driver, but libcuda.so.1 is not installed. Install the driver "
                "(in a container, pass the GPU through), or use the cpu device");
#define FR_LOAD(name, symbol, parameters)                                                        \
  if (!(driver.name = (decltype(driver.name))dlsym(library, #symbol)))                           \
    return fail(FERRULE_DEVICE_FAILED, "NVIDIA's driver lacks %s. Install version 525 or later", \
                #symbol);
  FR_DRIVER_FUNCTIONS(FR_LOAD)
#undef FR_LOAD
  int result = driver.init(0);
  if (result == not_initialized) return fail(FERRULE_DEVICE_FAILED, "%s", fork_problem);
  if (result == no_device)
    return fail(FERRULE_DEVICE_FAILED, "NVIDIA's driver sees no GPU. Check CUDA_VISIBLE_DEVICES");
  FR_TRY(checked(result, "starting CUDA"));
  FR_TRY(checked(driver.device_count(&count), "counting GPUs"));
  count = min(count, max_gpus);
  for (int index = 0; index < count; ++index) {
    Gpu& gpu = gpus[index];
    FR_TRY(checked(driver.device(&gpu.handle, index), "opening a GPU"));
    auto attribute = [&](int which) {
      int value = 0;
      driver.device_attribute(&value, which, gpu.handle);
      return value;
    };
    gpu.compute_capability = attribute(major_version) * 10 + attribute(minor_version);
    gpu.multiprocessors = attribute(multiprocessor_count);
    gpu.max_shared_bytes = attribute(shared_optin);
  }
  pthread_atfork(nullptr, nullptr, [] { strcpy(start_problem, fork_problem); });
  return FERRULE_OK;
}

}  // namespace

int start_driver(int* gpu_count) {
  pthread_once(&started, [] {
    if (load_driver()) strncpy(start_problem, error_text(), sizeof start_problem - 1);
  });
  if (*start_problem) return fail(FERRULE_DEVICE_FAILED, "%s", start_problem);
  if (gpu_count) *gpu_count = count;
  return FERRULE_OK;
}

bool driver_is_usable() { return !*start_problem; }

int find_gpu(int index, const Gpu** gpu) {
  FR_TRY(start_driver());
  if (index < 0 || index >= count)
    return fail(FERRULE_DEVICE_FAILED, "there is no cuda:%d; the driver sees %d GPUs", index,
                count);
  *gpu = &gpus[index];
  return FERRULE_OK;
}

int checked(int result, const char* doing) {
  if (!result) return FERRULE_OK;
  const char* text = nullptr;
  driver.error_string(result, &text);
  return fail(result == out_of_memory ? FERRULE_OUT_OF_MEMORY : FERRULE_DEVICE_FAILED,
              "CUDA error %d while %s: %s", result, doing, text ? text : "unknown");
}

DeviceScope::DeviceScope(FerruleDevice device) {
  if (device.kind == FERRULE_CPU) return;
  if (device.kind != FERRULE_CUDA) {
    status = fail(FERRULE_BAD_ARGUMENT, "device kind %d is neither the CPU nor CUDA", device.kind);
    return;
  }
  if ((status = find_gpu(device.index, &gpu))) return;
  Handle current = nullptr;
  Handle primary = __atomic_load_n(&primary_contexts[device.index], __ATOMIC_ACQUIRE);
  driver.current_context(&current);
  int handle;
  if (current &&
      (current == primary || (!driver.context_device(&handle) && handle == gpu->handle)) &&
      !driver.context_id(current, &context_id))
    return;
  // A primary context that has been reset keeps its handle, and starts again when it is retained.
  if (!primary || driver.context_id(primary, &context_id)) {
    if ((status = checked(driver.retain_primary_context(&primary, gpu->handle), "opening the GPU")) ||
        (status = checked(driver.context_id(primary, &context_id), "opening the GPU")))
      return;
    __atomic_store_n(&primary_contexts[device.index], primary, __ATOMIC_RELEASE);
  }
  status = checked(driver.push_context(primary), "switching to the GPU");
  pushed_ = !status;
}

DeviceScope::DeviceScope(GpuContext* context) {
  if (!context) return;
  pushed_ = context->is_alive() && !driver.push_context(context->handle);
  status = pushed_ ? FERRULE_OK : FERRULE_DEVICE_FAILED;
  if (pushed_) gpu = context->gpu, context_id = context->id;
}

DeviceScope::~DeviceScope() {
  Handle popped;
  if (pushed_) driver.pop_context(&popped);
}

OutsideCapture::OutsideCapture(const DeviceScope& scope) : active_(scope.gpu), mode_(2) {
  if (active_) driver.exchange_capture_mode(&mode_);
}

OutsideCapture::~OutsideCapture() {
  if (active_) driver.exchange_capture_mode(&mode_);
}

void prefer_huge_pages(void* data, int64_t bytes) {
  constexpr uintptr_t page = 2 << 20;
  if (!data || bytes < int64_t(2 * page)) return;
  const uintptr_t start = (uintptr_t(data) + page - 1) & -page,
                  end = (uintptr_t(data) + bytes) & -page;
  madvise((void*)start, end - start, MADV_HUGEPAGE);
}

// glibc's posix_memalign trims its blocks, so a freed one is too short for the same request. Each
// call would then fault in fresh pages, which can cost ten times what its kernels do.
static void* allocate_aligned(int64_t bytes) {
  void* block = malloc(size_t(bytes) + workspace_alignment);
  if (!block) return nullptr;
  auto* start = (void**)((uintptr_t(block) + workspace_alignment) & -uintptr_t(workspace_alignment));
  start[-1] = block;
  return start;
}

int allocate(const FerruleHost* host, FerruleDevice device, int64_t bytes, void** data) {
  bytes = max<int64_t>(bytes, 1);
  *data = nullptr;
  if (host && host->allocate) {
    *data = host->allocate(host->context, device, bytes);
  } else if (device.kind == FERRULE_CPU) {
    *data = allocate_aligned(bytes);
    prefer_huge_pages(*data, bytes);
  } else {
    DeviceScope scope(device);
    FR_TRY(scope.status);
    OutsideCapture relaxed(scope);
    if (int result = driver.allocate(data, bytes); result != out_of_memory)
      return checked(result, "allocating memory");
  }
  if (*data) return FERRULE_OK;
  return fail(FERRULE_OUT_OF_MEMORY, "%s has no room for %lld more bytes", device_text(device).text,
              (long long)bytes);
}

void release(const FerruleHost* host, FerruleDevice device, void* data) {
  if (!data) return;
  if (host && host->allocate) return host->release(host->context, device, data);
  if (device.kind == FERRULE_CPU) return free(((void**)data)[-1]);
  // A failure here must not replace the text of the one that is being cleaned up after.
  char text[message_bytes];
  strcpy(text, error_text());
  DeviceScope scope(device);
  if (!scope.status) {
    OutsideCapture relaxed(scope);
    driver.release(data);
  }
  strcpy(error_text(), text);
}

}  // namespace fr
