#include "pool.h"

#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

namespace fr {
namespace {

// Long enough to bridge the gap between two layers, and short enough to leave idle cores idle.
constexpr int64_t spin_nanoseconds = 100'000;

struct Pool {
  int is_busy;
  int epoch;  // Counts jobs. Sleeping workers wait for it to change.
  int seats, finished, sleepers, is_stopping;
  void (*work)(void*);
  void* data;
  int started;
  pthread_t threads[max_cpu_threads];
} pool;

int load(int& word) { return __atomic_load_n(&word, __ATOMIC_SEQ_CST); }
int exchange(int& word, int value) { return __atomic_exchange_n(&word, value, __ATOMIC_SEQ_CST); }
void increase(int& word, int by) { __atomic_add_fetch(&word, by, __ATOMIC_SEQ_CST); }

int64_t now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

void announce(int workers) {
  increase(pool.epoch, 1);
  if (load(pool.sleepers)) syscall(SYS_futex, &pool.epoch, FUTEX_WAKE_PRIVATE, workers);
}

void wait_for_job(int seen) {
  for (int64_t deadline = now() + spin_nanoseconds; now() < deadline; cpu_relax())
    if (load(pool.epoch) != seen) return;
  increase(pool.sleepers, 1);
  syscall(SYS_futex, &pool.epoch, FUTEX_WAIT_PRIVATE, seen, nullptr);
  increase(pool.sleepers, -1);
}

bool take_seat() {
  for (int seats = load(pool.seats); seats > 0;)
    if (__atomic_compare_exchange_n(&pool.seats, &seats, seats - 1, true, __ATOMIC_SEQ_CST,
                                    __ATOMIC_SEQ_CST))
      return true;
  return false;
}

void* serve(void*) {
  while (true) {
    int seen = load(pool.epoch);
    if (load(pool.is_stopping)) return nullptr;
    if (take_seat()) {
      pool.work(pool.data);
      increase(pool.finished, 1);
    }
    wait_for_job(seen);
  }
}

void start_workers(int wanted) {
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);  // Signals belong to the host's threads.
  while (pool.started < wanted &&
         !pthread_create(&pool.threads[pool.started], nullptr, serve, nullptr))
    ++pool.started;
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
}

__attribute__((constructor)) void forget_workers_after_fork() {
  pthread_atfork(nullptr, nullptr, [] { pool = Pool{}; });
}

// Workers must be gone before their code is unloaded.
__attribute__((destructor)) void stop_workers() {
  if (exchange(pool.is_busy, 1)) return;  // The process is exiting in the middle of a launch.
  exchange(pool.is_stopping, 1);
  announce(max_cpu_threads);
  while (pool.started) pthread_join(pool.threads[--pool.started], nullptr);
}

int usable_cores() {
  if (const char* chosen = getenv("FERRULE_NUM_THREADS"); chosen && atoi(chosen) > 0)
    return atoi(chosen);
  cpu_set_t allowed;
  int cores = sched_getaffinity(0, sizeof allowed, &allowed) ? int(sysconf(_SC_NPROCESSORS_ONLN))
                                                             : CPU_COUNT(&allowed);
  // A container may see every core of the machine and be given the time of only a few.
  if (FILE* limits = fopen("/sys/fs/cgroup/cpu.max", "re")) {
    char line[64] = "", *rest;
    int64_t quota = strtol(fgets(line, sizeof line, limits) ? line : "", &rest, 10);
    if (int64_t period = strtol(rest, nullptr, 10); quota > 0 && period > 0)
      cores = int(min<int64_t>(cores, ceildiv(quota, period)));
    fclose(limits);
  }
  return cores;
}

}  // namespace

int pool_size() {
  static int size;
  if (!load(size)) exchange(size, max(1, min(usable_cores(), max_cpu_threads)));
  return load(size);
}

void run_on_pool(int workers, void (*work)(void*), void* data) {
  // When another caller has the pool, the cores are in use already.
  if (workers <= 1 || exchange(pool.is_busy, 1)) return work(data);
  int helpers = min(workers, pool_size()) - 1;
  if (pool.started < helpers) start_workers(helpers);
  pool.work = work;
  pool.data = data;
  exchange(pool.finished, 0);
  exchange(pool.seats, helpers);
  announce(helpers);
  work(data);
  int joined = helpers - exchange(pool.seats, 0);
  for (int spins = 0; load(pool.finished) < joined; spins = min(spins + 1, 4096))
    if (spins < 4096)
      cpu_relax();
    else
      sched_yield();
  exchange(pool.is_busy, 0);
}

}  // namespace fr
