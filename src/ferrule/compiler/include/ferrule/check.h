// What checked code calls. The checker's own library defines it, and none of it returns to a
// thread that has done wrong.
#pragma once

#include "ferrule/frame.h"

#define FR_CHECK_API __attribute__((visibility("default")))

namespace fr::check {

enum Trait : uint32_t {
  reads = 1 << 0,
  writes = 1 << 1,
  atomic = 1 << 2,
  block_scoped = 1 << 3,
  acquires = 1 << 4,
  releases = 1 << 5,
  asynchronous = 1 << 6,
  unobserved = 1 << 7,  // An atomic whose result nothing uses.
  block_barrier = 1 << 8,
  warp_aligned = 1 << 9,
  warp_barrier = 1 << 10,
};

// An origin numbers the tensor or the allocation that a pointer is known to point into.
constexpr int unknown_origin = -1;

// A place in the Python source where something is checked.
struct Site {
  const char *where, *excerpt;
  const char* name;  // Of a buffer, a variable or an operation.
  uint32_t traits;
  int origin, rank, element_bytes;
  int bytes;
  int width;  // The elements along the last axis that must be in range.
  int lanes;  // Later lanes skip the access.
};

// An input may come from the kernel before this call. A constant never does.
enum class Content { constant, input, output, dependent_output };

struct Checker;

// One run of checked host code, whose launches it takes over.
class FR_CHECK_API Session {
 public:
  Session(Frame&, const Site* sites, int origin_count);
  Session(const Session&) = delete;
  ~Session();

  void tensor(int origin, int slot, Content);
  void workspace(int origin, void* data, int64_t bytes);
  // These two are said before a launch. `has_run` is set once it has a thread.
  void will_launch(bool* has_run, bool starts_early);
  // Memory that it cannot write needs no history of its readers.
  void will_write(int origin);
  // Said before a launch that has any of Hopper's asynchronous instructions.
  void will_use_agents();
  // Stands for the host in accesses to its own arrays.
  Thread& thread();

 private:
  Checker* checker_;
};

FR_CHECK_API void declare_shared(Thread&, int origin, void* data, int64_t bytes, int align);
FR_CHECK_API void declare_local(Thread&, int origin, void* data, int64_t bytes, bool is_set);

// `axes` holds an index, an extent and a stride for each axis. Each gives the element's address.
FR_CHECK_API void* check_load(Thread&, int site, const void* data, const int64_t* axes);
FR_CHECK_API void* check_store(Thread&, int site, const void* data, const int64_t* axes,
                               const void* value);
// An instruction's accesses open before it, and are closed together after it.
FR_CHECK_API void* open_access(Thread&, int site, const void* data, const int64_t* axes,
                               uint64_t most_bytes);
FR_CHECK_API void close_accesses(Thread&);

// Said before anything that waits. A shuffle also says which lane it reads.
FR_CHECK_API void approach(Thread&, int site, int source_lane = -1);
FR_CHECK_API void reach_end(Thread&);
FR_CHECK_API void fence(Thread&, bool is_block_scoped);
FR_CHECK_API void wait_for_grid(Thread&);
FR_CHECK_API void commit_copies(Thread&);
FR_CHECK_API void wait_copies(Thread&, int groups_left = -1);
// Said before a wgmma's operands are read, and again after it.
FR_CHECK_API void issue_product(Thread&, bool is_issuing);
FR_CHECK_API void check_turn(Thread&, int site, uint64_t state, uint64_t& last_state,
                             uint64_t& idle_turns);
FR_CHECK_API void unset_variable(Thread&, int site);
FR_CHECK_API void zero_divisor(Thread&, int site);
FR_CHECK_API void undefined_value(Thread&, int site, int shuffle_site, int source_lane);

// These stay out of line, since a kernel can have thousands of accesses to compile.
template <class T, class... Axes>
__attribute__((noinline)) T load(Thread& thread, int site, const void* data, Axes... given) {
  const int64_t axes[] = {given..., 0};
  return *(T*)check_load(thread, site, data, axes);
}

template <class T, class... Axes>
__attribute__((noinline)) void store(Thread& thread, T value, int site, const void* data,
                                     Axes... given) {
  const int64_t axes[] = {given..., 0};
  *(T*)check_store(thread, site, data, axes, &value) = value;
}

template <class... Axes>
__attribute__((noinline)) void* open(Thread& thread, uint64_t most_bytes, int site,
                                     const void* data, Axes... given) {
  const int64_t axes[] = {given..., 0};
  return open_access(thread, site, data, axes, most_bytes);
}

template <class... Sums>
__attribute__((noinline)) void update_sums(Thread& thread, int reading, int writing,
                                           Sums&... sums) {
  const void* const places[] = {&sums...};
  for (const void* place : places) {
    check_load(thread, reading, place, nullptr);
    check_store(thread, writing, place, nullptr, place);
  }
}

template <class T>
FR_INLINE T* expose(Thread& thread, int origin, T* variable) {
  declare_local(thread, origin, variable, sizeof(T), true);
  return variable;
}

template <class T>
FR_INLINE T if_set(Thread& thread, int site, bool is_set, T value) {
  if (!is_set) unset_variable(thread, site);
  return value;
}

template <class T>
FR_INLINE T divisor(Thread& thread, int site, T value) {
  if (value == 0) zero_divisor(thread, site);
  return value;
}

// A mark is 0, or tells which shuffle read a value from which lane outside its mask.
FR_INLINE int mark_source(int received, int site, uint32_t mask, int source_lane) {
  return mask >> source_lane & 1 ? received : 1 + site * warp_size + source_lane;
}

FR_INLINE void require_defined(Thread& thread, int site, int mark) {
  if (mark) undefined_value(thread, site, (mark - 1) / warp_size, (mark - 1) % warp_size);
}

// Starts a turn of a while loop, whose course depends on `values` and on memory.
template <class... Values>
FR_INLINE void turn(Thread& thread, uint64_t& last_state, uint64_t& idle_turns, int site,
                    Values... values) {
  uint64_t state = 0xcbf29ce484222325;
  auto mix = [&](const void* value, int bytes) {
    for (int i = 0; i < bytes; ++i) state = (state ^ ((const uint8_t*)value)[i]) * 0x100000001b3;
  };
  (mix(&values, sizeof values), ...);
  check_turn(thread, site, state, last_state, idle_turns);
}

}  // namespace fr::check
