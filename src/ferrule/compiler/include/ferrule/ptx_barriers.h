// PTX's barriers in shared memory, emulated on the CPU.
#pragma once

#include "ferrule/thread.h"

namespace fr {

struct MemoryBarrier {
  static constexpr int most = (1 << 20) - 1;

  uint64_t expected : 20, pending : 20, parity : 1;
  int64_t bytes : 23;

  static MemoryBarrier& at(Thread& thread, const void* address) {
    thread.require(uint64_t(address) % 8 == 0, "an mbarrier must be aligned to 8 bytes");
    return *(MemoryBarrier*)address;
  }

  void advance(Thread& thread, uint32_t arrivals, int64_t more_bytes) {
    thread.require(arrivals <= pending, "an mbarrier gets more arrivals than its phase expects");
    thread.require(bytes + more_bytes <= most && bytes + more_bytes >= -most,
                   "an mbarrier counts fewer than 2**20 bytes in a phase");
    pending -= arrivals;
    bytes += more_bytes;
    if (pending || bytes) return;
    pending = expected;
    parity ^= 1;
    thread.note({Event::phase_ends, this});
    thread.scheduler->wake(thread, this);
  }
};
static_assert(sizeof(MemoryBarrier) == 8);

FR_OUTLINE void init_barrier(Thread& thread, void* address, uint32_t count) {
  thread.require(count >= 1 && count <= MemoryBarrier::most,
                 "an mbarrier expects from 1 to 2**20 - 1 arrivals");
  thread.note({Event::barrier_starts, address});
  MemoryBarrier::at(thread, address) = {count, count, 0, 0};
}

FR_OUTLINE void arrive_at_barrier(Thread& thread, void* address, uint32_t count, uint32_t bytes) {
  thread.note({count ? Event::arrives : Event::uses_barrier, address});
  MemoryBarrier::at(thread, address).advance(thread, count, bytes);
}

FR_OUTLINE bool has_phase_ended(Thread& thread, const void* address, uint32_t parity) {
  thread.require(thread.owns(address), "a thread can wait only at its own block's mbarriers");
  const bool has_ended = MemoryBarrier::at(thread, address).parity != (parity & 1);
  thread.note({has_ended ? Event::passes : Event::uses_barrier, address});
  return has_ended;
}

FR_OUTLINE void wait_for_phase(Thread& thread, const void* address, uint32_t parity) {
  while (!has_phase_ended(thread, address, parity)) thread.scheduler->sleep(thread, address);
}

}  // namespace fr
