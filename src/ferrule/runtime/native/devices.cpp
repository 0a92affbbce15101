// Devices and memory, as plain C functions for Python's ctypes.
#include <string.h>

#include "pool.h"
#include "tensors.h"

namespace fr {

int python_fault_slot(const DeviceScope& scope, FaultSlot** slot) {
  GpuContext* context;
  FR_TRY(scope.context(&context));
  *slot = context ? context->direct_fault : nullptr;
  return FERRULE_OK;
}

int take_python_fault() {
  const GpuContext* context = known_context();
  return context ? take_fault(context->direct_fault) : FERRULE_OK;
}

extern "C" {

FR_API const char* fr_error_text() { return error_text(); }
FR_API int fr_pool_size() { return pool_size(); }
FR_API int fr_gpu_count(int* count) { return start_driver(count); }

// `facts` gets the compute capability, the multiprocessors and the driver's CUDA version.
FR_API int fr_gpu_facts(int index, int* facts, char* name, int name_bytes) {
  const Gpu* gpu;
  FR_TRY(find_gpu(index, &gpu));
  facts[0] = gpu->compute_capability;
  facts[1] = gpu->multiprocessors;
  driver.version(&facts[2]);
  return checked(driver.device_name(name, name_bytes, gpu->handle), "naming the GPU");
}

FR_API int fr_gpu_memory(FerruleDevice device, uint64_t* free_and_total) {
  DeviceScope scope(device);
  FR_TRY(scope.status);
  return checked(driver.memory_info(free_and_total, free_and_total + 1), "measuring memory");
}

FR_API int fr_context(FerruleDevice device, GpuContext** context) {
  return DeviceScope(device).context(context);
}

FR_API int fr_context_is_alive(GpuContext* context) { return context->is_alive(); }

FR_API int fr_allocate(FerruleDevice device, int64_t bytes, void** data) {
  return allocate(nullptr, device, bytes, data);
}

FR_API void fr_release(FerruleDevice device, GpuContext* context, void* data) {
  release(nullptr, device, context, data);
}

// Copies between the host and `device`, or within either, after the work on `stream`, and waits.
FR_API int fr_copy(FerruleDevice device, void* to, const void* from, int64_t bytes, void* stream) {
  DeviceScope scope(device);
  if (scope.status || !bytes) return scope.status;
  if (!scope.gpu) return memmove(to, from, bytes), FERRULE_OK;
  FR_TRY(checked(driver.copy(to, from, bytes, stream), "copying"));
  return checked(driver.synchronize_stream(stream), "waiting for a copy");
}

FR_API int fr_synchronize(FerruleDevice device) {
  DeviceScope scope(device);
  if (scope.status || !scope.gpu) return scope.status;
  FR_TRY(checked(driver.synchronize_context(), "waiting for the GPU"));
  return take_python_fault();
}

}  // extern "C"
}  // namespace fr
