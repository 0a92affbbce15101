// The CUDA driver, which is found on first use so that nothing needs it in order to load.
#pragma once

#include "support.h"

namespace fr {

using Handle = void*;

// The driver's CUlaunchAttribute and CUlaunchConfig.
struct LaunchAttribute {
  enum { cooperative = 2, cluster_extents = 4, programmatic_serialization = 6 } kind;
  alignas(8) unsigned value[16];
};
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// Each entry: our name, the driver's symbol, its parameters.
#define FR_DRIVER_FUNCTIONS(X)                                                          \
  X(init, cuInit, (unsigned))                                                           \
  X(version, cuDriverGetVersion, (int*))                                                \
  X(error_string, cuGetErrorString, (int, const char**))                                \
  X(device_count, cuDeviceGetCount, (int*))                                             \
  X(device, cuDeviceGet, (int*, int))                                                   \
  X(device_name, cuDeviceGetName, (char*, int, int))                                    \
  X(device_attribute, cuDeviceGetAttribute, (int*, int, int))                           \
  X(retain_primary_context, cuDevicePrimaryCtxRetain, (Handle*, int))                   \
  X(current_context, cuCtxGetCurrent, (Handle*))                                        \
  X(context_device, cuCtxGetDevice, (int*))                                             \
  X(context_id, cuCtxGetId, (Handle, uint64_t*))                                        \
  X(push_context, cuCtxPushCurrent_v2, (Handle))                                        \
  X(pop_context, cuCtxPopCurrent_v2, (Handle*))                                         \
  X(synchronize_context, cuCtxSynchronize, ())                                          \
  X(memory_info, cuMemGetInfo_v2, (uint64_t*, uint64_t*))                               \
  X(allocate, cuMemAlloc_v2, (void**, uint64_t))                                        \
  X(release, cuMemFree_v2, (void*))                                                     \
  X(allocate_host, cuMemHostAlloc, (void**, uint64_t, unsigned))                        \
  X(release_host, cuMemFreeHost, (void*))                                               \
  X(pointer_attributes, cuPointerGetAttributes, (unsigned, int*, void**, const void*))  \
  X(copy, cuMemcpyAsync, (void*, const void*, uint64_t, Handle))                        \
  X(create_stream, cuStreamCreate, (Handle*, unsigned))                                 \
  X(destroy_stream, cuStreamDestroy_v2, (Handle))                                       \
  X(synchronize_stream, cuStreamSynchronize, (Handle))                                  \
  X(stream_id, cuStreamGetId, (Handle, uint64_t*))                                      \
  X(is_capturing, cuStreamIsCapturing, (Handle, int*))                                  \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, (int*))                   \
  X(fill_words, cuMemsetD32Async, (void*, unsigned, uint64_t, Handle))                  \
  X(create_event, cuEventCreate, (Handle*, unsigned))                                   \
  X(destroy_event, cuEventDestroy_v2, (Handle))                                         \
  X(record_event, cuEventRecord, (Handle, Handle))                                      \
  X(synchronize_event, cuEventSynchronize, (Handle))                                    \
  X(elapsed_time, cuEventElapsedTime, (float*, Handle, Handle))                         \
  X(wait_for_event, cuStreamWaitEvent, (Handle, Handle, unsigned))                      \
  X(begin_capture, cuStreamBeginCapture_v2, (Handle, int))                              \
  X(end_capture, cuStreamEndCapture, (Handle, Handle*))                                 \
  X(instantiate_graph, cuGraphInstantiateWithFlags, (Handle*, Handle, uint64_t))        \
  X(launch_graph, cuGraphLaunch, (Handle, Handle))                                      \
  X(destroy_graph, cuGraphDestroy, (Handle))                                            \
  X(destroy_executable_graph, cuGraphExecDestroy, (Handle))                             \
  X(load_library, cuLibraryLoadData,                                                    \
    (Handle*, const void*, void*, void*, unsigned, void*, void*, unsigned))             \
  X(unload_library, cuLibraryUnload, (Handle))                                          \
  X(library_kernel, cuLibraryGetKernel, (Handle*, Handle, const char*))                 \
  X(kernel_function, cuKernelGetFunction, (Handle*, Handle))                            \
  X(kernel_attribute, cuKernelGetAttribute, (int*, int, Handle, int))                   \
  X(set_kernel_attribute, cuKernelSetAttribute, (int, int, Handle, int))                \
  X(encode_tensor_map, cuTensorMapEncodeTiled,                                          \
    (TensorMap*, int, unsigned, void*, const int64_t*, const int64_t*, const unsigned*, \
     const unsigned*, int, int, int, int))                                              \
  X(launch, cuLaunchKernelEx, (const LaunchConfig*, Handle, void**, void**))

struct Driver {
#define FR_DECLARE(name, symbol, parameters) int(*name) parameters;
  FR_DRIVER_FUNCTIONS(FR_DECLARE)
#undef FR_DECLARE
};
// Filled in by `start_driver`, which every DeviceScope calls.
FR_API extern Driver driver;

constexpr int max_gpus = 64;

struct Gpu {
  int handle;
  int compute_capability;
  int multiprocessors;
  int max_shared_bytes;
};

FR_API int start_driver(int* gpu_count = nullptr);
// Of a driver that has started: false in a forked child.
bool driver_is_usable();
FR_API int find_gpu(int index, const Gpu** gpu);
// Turns the driver's result into a status and an error text.
FR_API int checked(int result, const char* doing);

// A word of host memory that kernels can write.
using FaultSlot = const FerruleFault* volatile;

// A CUDA context. Memory, streams, events and graphs die with theirs, and must then be left alone:
// a new context gives out the same addresses, and may have the old one's handle. So whatever keeps
// one of those also keeps this record, which is never freed.
struct GpuContext {
  FR_API bool is_alive();

  uint64_t id;
  Handle handle;
  const Gpu* gpu;
  FaultSlot* direct_fault;  // For kernels that Python launches directly.

  struct SlotPage;
  SlotPage* pages;
  uint64_t page_id;  // The driver's, for the page that holds `direct_fault`.
  bool is_dead;
  GpuContext *next, *next_buried;
};

// The current context, if `DeviceScope::context` has been asked for it.
FR_API GpuContext* known_context();

// Makes a device current, unless it already is, and restores the caller's.
class FR_API DeviceScope {
 public:
  explicit DeviceScope(FerruleDevice);
  // Enters that very context, or the CPU for null. A dead one gives a status, but no error text.
  explicit DeviceScope(GpuContext*);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;

  // Null on the CPU. It allocates the first time that a context is asked for.
  int context(GpuContext** found) const;

  int status = FERRULE_OK;
  const Gpu* gpu = nullptr;  // Null on the CPU.
  uint64_t context_id = 0;

 private:
  bool pushed_ = false;
};

// Also true when the driver cannot say.
inline bool may_be_capturing(Handle stream) {
  int status = 0;
  return driver.is_capturing(stream, &status) || status;
}

// Lets this thread allocate and load code while some stream is being captured in a graph.
class FR_API OutsideCapture {
 public:
  explicit OutsideCapture(const DeviceScope&);
  ~OutsideCapture();

 private:
  bool active_;
  int mode_;
};

// For a large array in host memory, whose page faults can cost more than the work that fills it.
FR_API void prefer_huge_pages(void* data, int64_t bytes);
// Memory aligned to 256 bytes, from the host's allocator if it lends one.
FR_API int allocate(const FerruleHost*, FerruleDevice, int64_t bytes, void** data);
FR_API void release(const FerruleHost*, FerruleDevice, void* data);
// For memory that may have outlived the context in which it was allocated.
inline void release(const FerruleHost* host, FerruleDevice device, GpuContext* context, void* data) {
  if (DeviceScope scope(context); !scope.status) release(host, device, data);
}

// A slot of `known_context()`. It must be neither read nor released once that is dead.
FR_API int acquire_fault_slot(FaultSlot** slot);
FR_API void release_fault_slot(FaultSlot* slot);
// The status that was reported, if any, with its error text. The slot is then clear.
FR_API int take_fault(FaultSlot* slot);

}  // namespace fr
