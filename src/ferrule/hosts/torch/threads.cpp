// A host's `parallel_for` on an OpenMP runtime that the process has already loaded.
#include <stdint.h>

namespace {

// GOMP_parallel, which the runtimes of GCC, LLVM and Intel all export.
using RunTeam = void (*)(void (*member)(void*), void* data, unsigned threads, unsigned flags);

struct Loop {
  int64_t count;
  void (*task)(void*, int64_t);
  void* data;
  int64_t next;
};

void take_tasks(void* shared) {
  Loop& loop = *(Loop*)shared;
  for (int64_t index; (index = __atomic_fetch_add(&loop.next, 1, __ATOMIC_RELAXED)) < loop.count;)
    loop.task(loop.data, index);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) void fr_openmp_for(void* run_team, int64_t count,
                                                                     void (*task)(void*, int64_t),
                                                                     void* data) {
  Loop loop{count, task, data, 0};
  // Always the whole team: GCC's runtime ends and restarts threads when the team's size changes.
  ((RunTeam)run_team)(take_tasks, &loop, 0, 0);
}
