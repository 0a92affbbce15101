// Lets Python handle signals, such as Ctrl-C's, while its main thread is in a CPU kernel.
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "python.h"

namespace fr {
namespace {

// Taking the GIL from a busy thread costs 5 ms, so it is done seldom.
constexpr int64_t milliseconds_between_checks = 200;

int32_t has_handler_raised(void*) {
  static __thread int64_t next_check;
  timespec time;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  const int64_t now = time.tv_sec * 1000 + time.tv_nsec / 1'000'000;
  if (now < next_check) return false;
  next_check = now + milliseconds_between_checks;
  if (syscall(SYS_gettid) != getpid()) return false;  // Only the main thread runs handlers.
  const int state = PyGILState_Ensure();
  const bool has_raised = PyErr_CheckSignals();
  PyGILState_Release(state);
  return has_raised;
}

}  // namespace

FerruleInterrupt python_signals{{FERRULE_EXTENSION_INTERRUPT}, has_handler_raised};

}  // namespace fr
