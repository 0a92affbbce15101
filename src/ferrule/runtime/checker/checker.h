// The checker's state. It runs the blocks of a launch one after another, on the caller's thread.
#pragma once

#include <string>

#include "clock.h"
#include "ferrule/check.h"
#include "shadow.h"

namespace fr::check {

// Thrown and caught on one fiber.
struct Finding {
  std::string text;
};

enum class Space { none, global, shared, local };

// A tensor or an allocation.
struct Region {
  Space space = Space::none;
  uint64_t start = 0, bytes = 0;
  int align = 16;  // What a GPU promises. The CPU's address may be better aligned by chance.
  bool starts_set = false;
  bool is_tracked = false;   // Whether the running launch can write it.
  bool is_constant = false;  // So far, as no kernel can have written it.

  bool holds(uint64_t address, uint64_t count) const {
    return address - start <= bytes && count <= bytes - (address - start);
  }
};

struct LocalRegion : Region {
  std::vector<uint8_t> set;
};

struct Access {
  int site;
  const int64_t* axes;
  uint64_t address;
  int bytes;
  Region* region;
};

// An access whose instruction has not finished, with what it needs of the moment before.
struct OpenAccess {
  Access access;
  std::vector<int64_t> axes;
  std::vector<char> before;
};

struct Copy {
  Access access;
  int64_t group;
};

// Clocks that travel through fences and atomics. One with block scope stays in its block.
struct ScopedClocks {
  Clock device, block;

  void join(const ScopedClocks& other) { device.join(other.device), block.join(other.block); }
};

struct Knowledge {
  Clock seen;                 // What happens before the thread's next access.
  ScopedClocks fenced;        // What its next atomic write publishes.
  ScopedClocks observed;      // What its atomic reads have found, and its next fence makes seen.
  bool follows_grid = false;  // Whether it is known that the kernel before this one has ended.
};

// What the atomic writes to one address have published.
struct Publication {
  ScopedClocks clocks;
  uint32_t block = 0;
};

struct Gathering;

struct ThreadState {
  enum Stage { running, at_block_barrier, at_counted_barrier, at_warp_meeting, returned, at_end };

  int index = 0;
  Stage stage = running;
  uint32_t time = 0;
  Knowledge knowledge;
  std::vector<LocalRegion> locals;
  std::vector<OpenAccess> open;
  int open_count = 0;
  std::vector<Copy> copies;
  int64_t copy_group = 0;
  // Of its latest wait.
  int site = 0, source_lane = -1, barrier = 0, expected = 0;
  uint32_t mask = 0;
  std::shared_ptr<Gathering> gathering;
  // The last rounds of the search for endless loops in which it ran, and in which it idled.
  int64_t active_round = -1, idle_round = -1;
  int idle_turns = 0;  // In that round.

  int warp() const { return index / warp_size; }
  uint32_t lane_bit() const { return 1u << index % warp_size; }
};

// One use of a barrier.
struct Gathering {
  Knowledge knowledge;
  int arrived = 0, expected = 0, first_thread = 0, first_site = 0;
  // The first lane of each warp to arrive, and where it did.
  ThreadState* leaders[32] = {};
  int leader_sites[32] = {};
  Clock last_seen;
};

constexpr int barrier_count = 16;

// Generated code reaches the checker through its thread's scheduler, and host code through its
// frame's services. Each passes the real work on to the runtime's own.
struct Checker : Scheduler, Services {
  Checker(Frame&, const Site* sites, int origin_count);

  Frame& frame;
  const Services* runtime;
  const Site* sites;
  std::vector<Region> regions;  // By origin. A local one says only where its threads keep theirs.
  uint64_t local_count = 0;
  std::vector<int> written_origins;
  std::unique_ptr<Shadow> global_shadow;
  bool knows_first_half = false;
  Thread host_thread{};
  ThreadState host;
  std::string finding;

  // Of the running launch.
  const LaunchShape* shape = nullptr;
  const CpuKernel* kernel = nullptr;
  bool* has_run = nullptr;
  bool starts_early = false;
  const Scheduler* fibers = nullptr;
  int warps = 0, clock_height = 0;
  std::unordered_map<uint64_t, Publication> global_publications;

  // Of the running block.
  uint32_t block = 0;
  uint32_t floor = 0;  // Every access before this time precedes a barrier for the whole block.
  std::vector<ThreadState> threads;
  Shadow shared_shadow;
  std::unordered_map<uint64_t, Publication> shared_publications;
  std::shared_ptr<Gathering> gatherings[barrier_count];
  uint64_t changes = 0;  // Counts the stores that changed something, and the threads that ended.
  int64_t round = 0, hopeless_rounds = 0;

  static Checker& of(Thread& thread) {
    return *const_cast<Checker*>(static_cast<const Checker*>(thread.scheduler));
  }
  ThreadState& state(Thread& thread) { return shape ? threads[thread.flat_index] : host; }
  Shadow& shadow(const Region& region) {
    return region.space == Space::shared ? shared_shadow : *global_shadow;
  }
  void raise(Clock& clock, int warp, uint32_t lanes, uint32_t time) const {
    clock.raise(clock_height, uint64_t(block) * warps + warp, lanes, time);
  }
  // All that the thread has seen or done so far.
  Clock release(ThreadState& me) const {
    Clock clock = me.knowledge.seen;
    raise(clock, me.warp(), me.lane_bit(), ++me.time);
    return clock;
  }

  // Keeps the first finding. It returns only to host code.
  void stop(Thread&, const char* text);
  void stop_if_found(Thread& thread) {
    if (!finding.empty()) stop(thread, "");
  }
};

// Runs a check on behalf of generated code, which no exception may enter.
template <class Check>
FR_INLINE void guarded(Thread& thread, Check check) {
  Checker& checker = Checker::of(thread);
  try {
    return check(checker, checker.state(thread));
  } catch (Finding& found) {
    if (checker.finding.empty()) checker.finding.swap(found.text);
  } catch (...) {
  }
  checker.stop(thread, "out of memory");
}

// races.cpp
void record_access(Checker&, ThreadState&, const Access&, bool keeps_value);
void finish_copy(Checker&, ThreadState&, const Access&);

// waits.cpp
Scheduler checking_scheduler();

// reports.cpp
[[noreturn]] void report_index(const Checker&, const ThreadState&, const Access&, int axis);
[[noreturn]] void report_outside(const Checker&, const ThreadState&, const Access&);
[[noreturn]] void report_misaligned(const Checker&, const ThreadState&, const Access&, int needed);
[[noreturn]] void report_early(const Checker&, const ThreadState&, const Access&);
[[noreturn]] void report_unset(const Checker&, const ThreadState&, const Access&);
[[noreturn]] void report_race(const Checker&, const ThreadState&, const Access&, Record earlier);
[[noreturn]] void report(const Checker&, int site, const char* kind, const std::string& problem,
                         const char* hint, int other_site = -1, const std::string& other = "");
std::string thread_text(const Checker&, int index);
std::string thread_and_block_text(const Checker&, int index);
std::string deadlock_text(const Checker&);

}  // namespace fr::check
