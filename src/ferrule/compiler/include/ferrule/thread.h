// A GPU thread as a kernel sees it on the CPU.
#pragma once

#include "ferrule/numbers.h"

namespace fr {

constexpr int warp_size = 32;

struct Dim3 {
  int x, y, z;
};

struct Thread;

// Runs once for a warp's meeting. `lanes[i]` is what lane i brought, for each bit i of `present`.
using WarpAction = void (*)(void* const* lanes, uint32_t present);

// The ways in which a thread waits for others. A thread that has ended counts as having arrived.
struct Scheduler {
  // Arrives at a barrier for `expected` threads (0 for the whole block) and, if `waits`, returns
  // how many of them voted true.
  int (*barrier)(Thread&, int id, int expected, bool waits, bool vote);
  void (*converge)(Thread&, uint32_t mask, void* payload, WarpAction action);
  void (*yield)(Thread&);
};

struct Thread {
  Dim3 index, block;
  int flat_index;
  char* shared;
  const Scheduler* scheduler;  // Null in a kernel that never waits.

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
};

}  // namespace fr
