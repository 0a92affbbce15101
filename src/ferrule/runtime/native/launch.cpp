#include "launch.h"

#include <sched.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "fibers.h"
#include "pool.h"
#include "tensor_maps.h"

namespace fr {
namespace {

constexpr int64_t max_grid[] = {highest<int>, 65535, 65535}, max_block[] = {1024, 1024, 64};
constexpr int64_t max_threads = 1024;
// The most that any GPU gives a block, so that what runs on the CPU can run on one.
constexpr int64_t max_cpu_shared_bytes = 227 * 1024;
constexpr int64_t max_cluster_size = 8;
// Below this many operations, handing work to another core costs more than it saves.
constexpr double least_work_per_core = 32768;

int check_shape(const LaunchShape& shape, int64_t max_shared_bytes) {
  for (int axis = 0; axis < 3; ++axis) {
    if (shape.grid[axis] < 0 || shape.grid[axis] > max_grid[axis])
      return fail(FERRULE_BAD_ARGUMENT, "%s: a grid is at most %s blocks, but this one is %s",
                  shape.kernel, shape_text(max_grid, 3).text, shape_text(shape.grid, 3).text);
    if (shape.block[axis] < 0 || shape.block[axis] > max_block[axis] ||
        (axis == 2 && shape.block[0] * shape.block[1] * shape.block[2] > max_threads))
      return fail(FERRULE_BAD_ARGUMENT,
                  "%s: a block has at most 1024 threads, and 64 along z, but this one is %s",
                  shape.kernel, shape_text(shape.block, 3).text);
  }
  if (shape.cluster_size < 1 || shape.cluster_size > max_cluster_size ||
      shape.grid[0] % shape.cluster_size)
    return fail(FERRULE_BAD_ARGUMENT,
                "%s: a cluster has 1 to 8 blocks and divides the grid, but it has %lld of %lld",
                shape.kernel, (long long)shape.cluster_size, (long long)shape.grid[0]);
  int64_t bytes = shape.dynamic_shared_bytes;
  if (bytes < 0 || bytes > max_shared_bytes - shape.static_shared_bytes)
    return fail(FERRULE_BAD_ARGUMENT,
                "%s: a block has at most %lld bytes of shared memory, but this one asks for %lld",
                shape.kernel, (long long)max_shared_bytes,
                (long long)add(bytes, shape.static_shared_bytes));
  return FERRULE_OK;
}

int64_t volume(const int64_t (&extents)[3]) { return extents[0] * extents[1] * extents[2]; }

// Shared memory and stacks, kept between launches because mapping them is slow.
class Scratch {
 public:
  explicit Scratch(int64_t bytes) {
    if (!bytes) return;
    for (Header*& place : idle_)
      if (!header_ && __atomic_load_n(&place, __ATOMIC_RELAXED))
        header_ = __atomic_exchange_n(&place, nullptr, __ATOMIC_ACQUIRE);
    if (header_ && header_->bytes >= bytes) return;
    unmap(header_);
    void* mapped = mmap(nullptr, sizeof(Header) + bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    header_ = mapped == MAP_FAILED ? nullptr : (Header*)mapped;
    if (!header_) return;
    madvise(mapped, sizeof(Header) + bytes, MADV_NOHUGEPAGE);  // Only the stacks' tops are used.
    header_->bytes = bytes;
  }
  ~Scratch() {
    for (Header*& place : idle_)
      if (header_) header_ = __atomic_exchange_n(&place, header_, __ATOMIC_ACQ_REL);
    unmap(header_);
  }
  char* data() const { return header_ ? (char*)(header_ + 1) : nullptr; }

  static void unmap_idle() {
    for (Header*& place : idle_) unmap(__atomic_exchange_n(&place, nullptr, __ATOMIC_ACQUIRE));
  }

 private:
  struct alignas(4096) Header {
    int64_t bytes;
  };
  static void unmap(Header* header) {
    if (header) munmap(header, sizeof(Header) + header->bytes);
  }
  static inline Header* idle_[256];
  Header* header_ = nullptr;
};

__attribute__((destructor)) void unmap_scratch() { Scratch::unmap_idle(); }

// Blocks are handed out in order, so one that waits for an earlier block is never left alone.
struct CpuLaunch {
  const LaunchShape& shape;
  const CpuKernel& kernel;
  int64_t blocks, blocks_at_once, blocks_between_looks;
  const FerruleInterrupt* interrupt;
  char* caller_error_text;
  pthread_t caller = pthread_self();
  int status = FERRULE_OK;
  alignas(64) int64_t next_block = 0;
  int busy_helpers = 0;

  // Only the caller can ask the host whether to stop, so it goes on asking until all have ended.
  void work() {
    const bool is_caller = pthread_equal(caller, pthread_self());
    if (!is_caller) __atomic_add_fetch(&busy_helpers, 1, __ATOMIC_RELAXED);
    take_blocks();
    if (!is_caller) __atomic_sub_fetch(&busy_helpers, 1, __ATOMIC_RELAXED);
    for (int spins = 0; is_caller && interrupt && __atomic_load_n(&busy_helpers, __ATOMIC_RELAXED);)
      if (spins < 4096)
        cpu_relax(), ++spins;
      else
        must_stop(), sched_yield();
  }

  void take_blocks() {
    bool has_fibers = kernel.run_thread;
    bool has_shared = has_fibers || shape.static_shared_bytes || shape.dynamic_shared_bytes;
    int64_t shared_bytes = shape.cluster_size * shared_region_bytes;
    Scratch scratch(has_shared * (shared_bytes + shared_region_bytes) +
                    has_fibers * fiber_memory_bytes(shape, kernel));
    char* shared = scratch.data() + (-uint64_t(scratch.data()) & (shared_region_bytes - 1));
    if (has_shared && !scratch.data())
      return stop(
          fail(FERRULE_OUT_OF_MEMORY, "%s: no memory for the threads' stacks", shape.kernel));
    auto look = [](void* launch) { return ((CpuLaunch*)launch)->must_stop(); };
    while (!must_stop()) {
      int64_t first = __atomic_fetch_add(&next_block, blocks_at_once, __ATOMIC_RELAXED);
      if (first >= blocks) return;
      if (!has_fibers)
        run_as_loops(first, min(first + blocks_at_once, blocks), shared);
      else if (int failure = run_cluster_as_fibers(shape, kernel, shape.block_at(first), shared,
                                                   shared + shared_bytes, look, this))
        stop(failure);
    }
  }

  // A kernel has no destructors to run, so a stopped one is simply jumped out of.
  __attribute__((noinline)) void run_as_loops(int64_t first, int64_t last, char* shared) {
    struct Escape : Watch {
      CpuLaunch* launch;
      jmp_buf exit;
    } escape;
    escape.launch = this;
    escape.look = [](Watch& watch) {
      Escape& escape = static_cast<Escape&>(watch);
      if (escape.launch->must_stop()) _longjmp(escape.exit, 1);
      return statements_between_looks;
    };
    if (_setjmp(escape.exit)) return;
    for (int64_t start = first, end; start < last; start = end) {
      if (start != first) escape.look(escape);
      end = min(start + blocks_between_looks, last);
      kernel.run_blocks(kernel.closure, shape, start, end, shared, escape);
    }
  }

  int must_stop() {
    if (interrupt && !__atomic_load_n(&status, __ATOMIC_RELAXED) &&
        pthread_equal(caller, pthread_self()) && interrupt->must_stop(interrupt->context))
      stop(fail(FERRULE_INTERRUPTED, "%s was interrupted", shape.kernel));
    return __atomic_load_n(&status, __ATOMIC_RELAXED);
  }

  void stop(int why) {
    int ok = FERRULE_OK;
    if (__atomic_compare_exchange_n(&status, &ok, why, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
      memmove(caller_error_text, error_text(), message_bytes);
  }
};

bool launch_cpu(Frame& frame, const LaunchShape& shape, const CpuKernel& kernel) {
  if (frame.status || (frame.status = check_shape(shape, max_cpu_shared_bytes))) return false;
  int64_t blocks = volume(shape.grid);
  if (!blocks || !volume(shape.block)) return true;
  double work = double(blocks) * volume(shape.block) * kernel.cost * (kernel.run_thread ? 16 : 1);
  int workers =
      int(min(min<double>(frame.multiprocessors, blocks), 1 + work / least_work_per_core));
  int64_t at_once = kernel.run_thread ? shape.cluster_size
                    : workers == 1    ? blocks
                                      : ceildiv<int64_t>(blocks, workers * 16);
  // A high cost is a guess at loops, which either poll or end soon.
  int64_t block_cost = volume(shape.block) * (1 + min<int64_t>(kernel.cost, 4096));
  int64_t between_looks = ceildiv(statements_between_looks, block_cost);
  CpuLaunch launch{shape, kernel, blocks, at_once, between_looks, frame.interrupt, error_text()};
  if (workers > 1 && frame.host && frame.host->parallel_for)
    frame.host->parallel_for(
        frame.host->pool, workers, [](void* data, int64_t) { ((CpuLaunch*)data)->work(); },
        &launch);
  else
    run_on_pool(workers, [](void* data) { ((CpuLaunch*)data)->work(); }, &launch);
  // A failed assert comes first: the threads that it ends may be what left the others waiting.
  const FerruleFault* fault = *frame.fault;
  frame.status = fault ? fail(fault->status, "%s", fault->text) : launch.status;
  return !frame.status;
}

bool launch_cuda(Frame& frame, const LaunchShape& shape, int kernel, void** arguments) {
  const Gpu* gpu;
  if (frame.status || (frame.status = find_gpu(frame.device.index, &gpu))) return false;
  if ((frame.status = check_shape(shape, gpu->max_shared_bytes))) return false;
  if (!volume(shape.grid) || !volume(shape.block)) return true;
  LaunchAttribute attributes[3];
  LaunchConfig config{{}, {}, unsigned(shape.dynamic_shared_bytes), frame.stream, attributes};
  for (int axis = 0; axis < 3; ++axis) {
    config.grid[axis] = shape.grid[axis];
    config.block[axis] = shape.block[axis];
  }
  if (shape.starts_early)
    attributes[config.attribute_count++] = {LaunchAttribute::programmatic_serialization, {1}};
  if (shape.is_cooperative)
    attributes[config.attribute_count++] = {LaunchAttribute::cooperative, {1}};
  if (shape.cluster_size > 1 && gpu->compute_capability >= 90)
    attributes[config.attribute_count++] = {LaunchAttribute::cluster_extents,
                                            {unsigned(shape.cluster_size), 1, 1}};
  int result = driver.launch(&config, frame.kernels[kernel], arguments, nullptr);
  if (!result) return true;
  frame.status = checked(result, "launching");
  fail(frame.status, "%s: %s", shape.kernel, error_text());
  return false;
}

constexpr Services services{launch_cpu, launch_cuda, error_text, encode_tensor_map, type_bytes};

// The driver would otherwise load the code at the first launch, which may synchronise.
int load_in_context(Handle kernel) {
  Handle function;
  return checked(driver.kernel_function(&function, kernel), "loading a kernel");
}

int load_image(const void* image, Handle* library) {
  if (!image) return FERRULE_OK;
  return checked(driver.load_library(library, image, nullptr, nullptr, 0, nullptr, nullptr, 0),
                 "loading kernels");
}

int load_kernel(const CudaKernel& info, const Gpu& gpu, Handle library, Handle* kernel) {
  enum { static_shared_bytes = 1, max_dynamic_shared_bytes = 8 };
  FR_TRY(checked(driver.library_kernel(kernel, library, info.name), "finding a kernel"));
  FR_TRY(load_in_context(*kernel));
  if (!info.has_dynamic_shared) return FERRULE_OK;
  int used = 0;
  driver.kernel_attribute(&used, static_shared_bytes, *kernel, gpu.handle);
  return checked(driver.set_kernel_attribute(max_dynamic_shared_bytes, gpu.max_shared_bytes - used,
                                             *kernel, gpu.handle),
                 "allowing a kernel its shared memory");
}

int load_kernels(const Program& program, const Gpu& gpu, LoadedProgram& loaded) {
  FR_TRY(load_image(program.image, &loaded.library));
  if (!(loaded.kernels = (Handle*)calloc(2 * program.kernel_count, sizeof(Handle))))
    return fail(FERRULE_OUT_OF_MEMORY, "out of memory");
  loaded.own_libraries = loaded.kernels + program.kernel_count;
  for (int index = 0; index < program.kernel_count; ++index) {
    const CudaKernel& info = program.kernels[index];
    Handle& own = loaded.own_libraries[index];
    FR_TRY(load_image(info.image, &own));
    FR_TRY(load_kernel(info, gpu, info.image ? own : loaded.library, loaded.kernels + index));
  }
  return FERRULE_OK;
}

}  // namespace

int load_program(const Program* program, const DeviceScope& scope, LoadedProgram* loaded) {
  *loaded = {program};
  if (!program->kernel_count) return FERRULE_OK;
  OutsideCapture relaxed(scope);
  const int status = load_kernels(*program, *scope.gpu, *loaded);
  if (!status) return FERRULE_OK;
  unload_program(loaded);
  int version = 0;
  driver.version(&version);
  return fail(
      status,
      "%s. The GPU is sm_%d and its driver supports CUDA %d.%d; the code must be compiled for "
      "that arch, by an NVRTC of no later major version",
      error_text(), scope.gpu->compute_capability, version / 1000, version % 1000 / 10);
}

int load_in_context(const LoadedProgram& loaded) {
  for (int index = 0; loaded.kernels && index < loaded.program->kernel_count; ++index)
    FR_TRY(load_in_context(loaded.kernels[index]));
  return FERRULE_OK;
}

void unload_program(LoadedProgram* loaded) {
  auto unload = [](Handle library) {
    if (library && !start_driver()) driver.unload_library(library);
  };
  unload(loaded->library);
  for (int index = 0; loaded->kernels && index < loaded->program->kernel_count; ++index)
    unload(loaded->own_libraries[index]);
  free(loaded->kernels);
  *loaded = {};
}

int run_program(const LoadedProgram& loaded, const DeviceScope& scope, Frame& frame) {
  FaultSlot cpu_fault = nullptr;
  frame.services = &services;
  frame.kernels = loaded.kernels;
  if (scope.gpu) {
    frame.multiprocessors = scope.gpu->multiprocessors;
  } else {
    bool is_lent = frame.host && frame.host->parallel_for && frame.host->threads > 0;
    frame.multiprocessors = is_lent ? min(frame.host->threads, max_cpu_threads) : pool_size();
    frame.fault = &cpu_fault;
  }
  loaded.program->run(frame);
  return frame.status;
}

}  // namespace fr
