// What generated host code sees of one call. The runtime fills it in, and does the launching.
#pragma once

#include "ferrule/abi.h"
#include "ferrule/faults.h"
#include "ferrule/tensor_map.h"
#include "ferrule/thread.h"
#include "ferrule/utilities.h"
#include "ferrule/vector.h"

namespace fr {

static_assert(sizeof(FerruleFault) == Faults::entry_bytes);
static_assert(sizeof(PartTable) == FERRULE_MAX_TENSORS * sizeof(int64_t));
constexpr int64_t workspace_alignment = 256;
constexpr int64_t statements_between_looks = 1 << 20;

struct Frame;

struct LaunchShape {
  const char* kernel;
  int64_t grid[3], block[3];
  int64_t static_shared_bytes, dynamic_shared_bytes;
  bool starts_early = false;  // The kernel itself waits for the one before it in the stream.
  int64_t cluster_size = 1;
  bool is_cooperative = false;  // All its blocks are resident at once.

  FR_INLINE Dim3 block_at(int64_t n) const {
    return {int(n % grid[0]), int(n / grid[0] % grid[1]), int(n / grid[0] / grid[1])};
  }
  FR_INLINE Dim3 block_after(Dim3 at) const {
    if (at.x + 1 < grid[0]) return {at.x + 1, at.y, at.z};
    return at.y + 1 < grid[1] ? Dim3{0, at.y + 1, at.z} : Dim3{0, 0, at.z + 1};
  }
};

struct CpuKernel {
  int64_t local_bytes;
  int64_t cost;  // A guess at the operations in one thread.
  const void* closure;
  void (*run_blocks)(const void* closure, const LaunchShape&, int64_t first, int64_t last,
                     char* shared, Watch&);
  void (*run_thread)(const void* closure, Thread&);
};

struct Services {
  bool (*launch_cpu)(Frame&, const LaunchShape&, const CpuKernel&);
  bool (*launch_cuda)(Frame&, const LaunchShape&, int kernel, void** arguments);
  char* (*message)();  // The calling thread's error text, with room for `message_bytes`.
  void (*encode_tensor_map)(Frame&, const TensorTiling&, TensorMap*);
  int64_t (*type_bytes)(int type, int64_t count);
};
constexpr int message_bytes = 4096;

// Where a prepare step's memory comes from, in place of a workspace.
struct Keeper {
  virtual void* allocate(Frame&, int64_t bytes) = 0;
  virtual void keep(int result, void* data, const int64_t* shape, int rank) = 0;
  virtual void keep_number(int result, void* data) = 0;

 protected:
  ~Keeper() = default;
};

struct CudaKernel {
  const char* name;
  bool has_dynamic_shared;
  const void* image;  // Its own, if another compiler built it.
};

// Compiled host code, and the image that holds its GPU kernels.
struct Program {
  void (*run)(Frame&);
  const void* image;
  int kernel_count;
  const CudaKernel* kernels;
};

struct Frame {
  const Services* services;
  FerruleDevice device;
  void* stream;
  const FerruleHost* host;
  void* const* kernels;
  int multiprocessors;
  const FerruleFault* volatile* fault;
  bool may_fault;  // Whether a kernel has been given that place.

  const FerruleTensor* slots;
  const int64_t* capacities;
  const int64_t* bounds;
  int part_count;  // Of a variadic input, whose parts have consecutive slots.

  char* workspace;
  int64_t workspace_bytes, workspace_used;
  Keeper* keeper;

  int phase;
  int half;             // 1 from the first launch that needs a data-dependent output.
  uint32_t written[2];  // The outputs that each half writes.
  int status;

  volatile int64_t* const* mirrors;
  uint32_t mirrored;

  const FerruleInterrupt* interrupt;  // May be null.

  bool must_stop() {
    if (!status && interrupt && interrupt->must_stop(interrupt->context))
      fail(FERRULE_INTERRUPTED, "the call was interrupted");
    return status;
  }
  uint64_t mirror(int output) const { return mirrors ? uint64_t(mirrors[output]) : 0; }
  template <class Pointer>
  Pointer data(int slot) const {
    return (Pointer)slots[slot].data;
  }
  int rank(int slot) const { return slots[slot].rank; }
  int64_t extent(int slot, int64_t axis) const {
    if (axis < 0) axis += rank(slot);
    return axis >= 0 && axis < rank(slot) ? slots[slot].shape[axis] : 1;
  }
  int64_t product(int slot, int64_t start, int64_t stop) const {
    auto clamp = [&](int64_t axis) {
      return max<int64_t>(0, min<int64_t>(axis < 0 ? axis + rank(slot) : axis, rank(slot)));
    };
    int64_t total = 1;
    for (int64_t axis = clamp(start); axis < clamp(stop); ++axis) total *= slots[slot].shape[axis];
    return total;
  }
  int64_t bytes(int slot) const {
    return services->type_bytes(slots[slot].type, product(slot, 0, FERRULE_MAX_RANK));
  }
  template <class Fact, class... Arguments>
  PartTable of_parts(Fact fact, int first_slot, Arguments... arguments) const {
    PartTable table{};
    for (int part = 0; part < part_count; ++part)
      table.of[part] = int64_t((this->*fact)(first_slot + part, arguments...));
    return table;
  }
  bool equals(int slot, const void* text) const {
    return __builtin_strcmp(data<const char*>(slot), (const char*)text) == 0;
  }

  template <class T>
  T* allocate(int64_t count) {
    if (count < 0 || count > highest<int64_t> / 1024) {
      fail(FERRULE_BAD_ARGUMENT, "a workspace buffer cannot have ", count, " elements");
      return nullptr;
    }
    int64_t bytes = (count * sizeof(T) + workspace_alignment - 1) & -workspace_alignment;
    if (keeper) return (T*)keeper->allocate(*this, bytes);
    workspace_used += bytes;
    if (workspace_used > workspace_bytes)
      fail(FERRULE_BAD_ARGUMENT, "the workspace has ", workspace_bytes,
           " bytes, but this call needs at least ", workspace_used);
    return (T*)(uint64_t(workspace) + workspace_used - bytes);
  }
  template <class... Extents>
  void keep(int result, void* data, Extents... extents) {
    const int64_t shape[] = {int64_t(extents)..., 0};
    keeper->keep(result, data, shape, sizeof...(extents));
  }

  // `axes` holds an extent, a stride and the box's extent for each axis, innermost first.
  template <class... Axes>
  TensorMap typed_tensor_map(const void* data, const void* where, int cuda_type,
                             bool fills_with_nan, int element_bytes, int swizzle_bytes,
                             int l2_promotion_bytes, Axes... axes) {
    const int64_t numbers[] = {axes...};
    TensorTiling tiling{(const char*)where,  (void*)data,   element_bytes,
                        sizeof...(axes) / 3, swizzle_bytes, l2_promotion_bytes};
    for (int axis = 0; axis < tiling.rank; ++axis) {
      tiling.extents[axis] = numbers[3 * axis];
      tiling.byte_strides[axis] = numbers[3 * axis + 1] * element_bytes;
      tiling.box[axis] = numbers[3 * axis + 2];
    }
    tiling.cuda_type = cuda_type;
    tiling.fills_with_nan = fills_with_nan;
    TensorMap map;
    services->encode_tensor_map(*this, tiling, &map);
    return map;
  }
  template <class... Numbers>
  TensorMap tensor_map(const void* data, const void* where, Numbers... numbers) {
    return typed_tensor_map(data, where, -1, false, numbers...);
  }

  bool enter_launch(bool needs_dependent_output, uint32_t outputs) {
    half |= needs_dependent_output;
    written[half] |= outputs;
    return phase == FERRULE_PHASE_ALL || half == (phase == FERRULE_PHASE_DATA);
  }
  Faults faults(const FerruleFault* table) {
    may_fault = true;
    return {(volatile uint64_t*)fault, uint64_t(table)};
  }
  template <class... Arguments>
  bool launch(const LaunchShape& shape, int kernel, Arguments... arguments) {
    void* addresses[] = {&arguments..., nullptr};
    return services->launch_cuda(*this, shape, kernel, addresses);
  }

  template <class... Parts>
  __attribute__((cold, noinline)) void fail(int why, const Parts&... parts) {
    if (status) return;
    status = why;
    services->message()[0] = 0;
    (append(parts), ...);
  }

 private:
  template <class T>
  void append(const char* format, T value) {
    char* text = services->message();
    int used = __builtin_strlen(text);
    __builtin_snprintf(text + used, message_bytes - used, format, value);
  }
  void append(const char* text) { append("%s", text); }
  void append(const FerruleTensor& tensor) {
    append("(");
    for (int axis = 0; axis < tensor.rank; ++axis)
      append(axis ? ", %lld" : "%lld", (long long)tensor.shape[axis]);
    append(tensor.rank == 1 ? ",)" : ")");
  }
  template <class T>
  void append(T number) {
    if constexpr (is_float<T> || is_narrow_float<T>)
      append("%g", cast<double>(number));
    else if constexpr (is_signed<T>)
      append("%lld", (long long)number);
    else
      append("%llu", (unsigned long long)number);
  }
};

// Gives back, when it ends, the workspace that one turn of a loop took.
struct WorkspaceScope {
  Frame& frame;
  int64_t used = frame.workspace_used;
  ~WorkspaceScope() { frame.workspace_used = used; }
};

}  // namespace fr
