// A GPU thread as a kernel sees it on the CPU.
#pragma once

#include "ferrule/numbers.h"

namespace fr {

constexpr int warp_size = 32;

// Each block's shared memory starts at a multiple of this, and those of a cluster are adjacent.
constexpr int64_t shared_region_bytes = 256 * 1024;

FR_INLINE uint32_t shared_offset(const void* address) {
  return uint64_t(address) % shared_region_bytes;
}

struct Dim3 {
  int x, y, z;
};

struct Thread;

// Runs once for a warp's meeting. `lanes[i]` is what lane i brought, for each bit i of `present`.
using WarpAction = void (*)(void* const* lanes, uint32_t present);

// What an asynchronous instruction is about to do, which only the checker listens to.
struct Event {
  enum Kind {
    barrier_starts,
    uses_barrier,
    arrives,
    phase_ends,
    passes,
    copy_reads,
    copy_writes,
    commits_copies,
    awaits_copy_reads,
    awaits_copies,
    product_reads,
    commits_products,
    awaits_products,
    fences_proxy,
  } kind;
  const void* address;
  uint32_t count;       // Of bytes, or of the groups that a wait leaves pending.
  const void* barrier;  // What tells of a copy's end, unless it belongs to a group.
};

// The ways in which a thread waits for others. A thread that has ended counts as having arrived.
struct Scheduler {
  // Arrives at a barrier for `expected` threads (0 for the whole block) and, if `waits`, returns
  // how many of them voted true.
  int (*barrier)(Thread&, int id, int expected, bool waits, bool vote);
  void (*converge)(Thread&, uint32_t mask, void* payload, WarpAction action);
  void (*yield)(Thread&);
  // A thread sleeps until another of its cluster wakes those at the same address.
  void (*sleep)(Thread&, const void* address);
  void (*wake)(Thread&, const void* address);
  void (*arrive_in_cluster)(Thread&, bool releases);
  void (*wait_for_cluster)(Thread&);
  void (*refuse)(Thread&, const char* problem);  // Ends the launch, and does not return.
  void (*note)(Thread&, const Event&);           // May be null.
};

// Looks at whether a launch has been stopped, and if it has, does not return.
struct Watch {
  int64_t (*look)(Watch&);  // Gives the number of statements to run before the next look.
};

struct Thread {
  Dim3 index, block;
  int flat_index;
  char* shared;
  const Scheduler* scheduler;  // Null in a kernel that never waits.
  int rank = 0, cluster_size = 1;
  Watch* watch = nullptr;
  int64_t until_look = 0;

  FR_INLINE void poll(int64_t statements) {
    if (__builtin_expect((until_look -= statements) < 0, 0)) until_look = watch->look(*watch);
  }
  FR_INLINE int lane() const { return flat_index % warp_size; }
  FR_INLINE int count(bool vote) { return scheduler->barrier(*this, 0, 0, true, vote); }
  FR_INLINE void sync() { count(false); }
  FR_INLINE void barrier(int id, int expected, bool waits) {
    scheduler->barrier(*this, id, expected, waits, false);
  }
  FR_INLINE void yield() { scheduler->yield(*this); }
  FR_INLINE void converge(uint32_t mask, void* payload, WarpAction action) {
    scheduler->converge(*this, mask, payload, action);
  }
  FR_INLINE void arrive_in_cluster(bool releases) { scheduler->arrive_in_cluster(*this, releases); }
  FR_INLINE void wait_for_cluster() { scheduler->wait_for_cluster(*this); }
  FR_INLINE void require(bool holds, const char* problem) {
    if (!holds) scheduler->refuse(*this, problem);
  }
  FR_INLINE void note(const Event& event) {
    if (scheduler->note) scheduler->note(*this, event);
  }
  FR_INLINE bool owns(const void* address) const {
    return (const char*)address - shared_offset(address) == shared;
  }
  template <class T>
  FR_INLINE T* in_block(T* address, uint32_t other) {
    require(other < uint32_t(cluster_size), "the cluster has no block of this rank");
    return (T*)(shared + (int(other) - rank) * shared_region_bytes + shared_offset(address));
  }
};

}  // namespace fr
