// The threads that share a CPU launch.
#pragma once

#include "support.h"

namespace fr {

// FERRULE_NUM_THREADS, else the cores that this process may use.
FR_API int pool_size();

// Calls `work` on this thread and on up to `workers - 1` others, and returns when all have ended.
// The others may join late or never, so each call must take work until none is left.
FR_API void run_on_pool(int workers, void (*work)(void*), void* data);

inline void cpu_relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

}  // namespace fr
