// The checker's state. It runs the clusters of a launch one after another, on the caller's thread.
#pragma once

#include <map>
#include <string>
#include <tuple>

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

// A register that a wgmma may still be using.
struct HeldRegister {
  uint32_t group;
  int site;
  bool is_sum;
};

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
  uint32_t bulk_groups = 0, product_groups = 0, cluster_arrivals = 0, cluster_waits = 0;
  std::map<uint64_t, HeldRegister> held;
  bool is_issuing = false;  // A wgmma, so that the registers it touches are that one's operands.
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

// An access, with the number of cluster barriers that its thread had arrived at.
struct Deed {
  Record record;
  uint32_t cluster_arrivals;
};

struct BarrierState {
  Deed start;
  Record phase;  // The agent of the copies that signal it.
  Knowledge arrived, ended;
};

struct ClusterMember {
  // These three change places with the checker's own while the block runs.
  uint32_t floor = 0;
  std::vector<ThreadState> threads;
  std::shared_ptr<Gathering> gatherings[check::barrier_count];

  int live = 0, barrier_count = 0;
  // What each other block's thread and each agent last did in the block's shared memory.
  std::map<std::tuple<uint32_t, uint32_t, uint32_t>, Deed> visits;
};

struct ClusterState {
  int rank = 0;  // Of the block that runs.
  uint64_t shared = 0;
  std::vector<ClusterMember> members;
  std::unordered_map<const void*, BarrierState> barriers;
  std::unordered_map<uint32_t, Knowledge> arrived;  // By the number of the cluster's barrier.
  Clock proxy_fenced;                               // The stores that agents can see.

  uint64_t rank_at(uint64_t address) const { return (address - shared) / shared_region_bytes; }
};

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
  bool has_agents = false;
  int warps = 0, agents = 0, clock_height = 0;  // `agents` counts the warps too.
  ClusterState cluster;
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
  ThreadState& state(Thread& thread) {
    if (!shape) return host;
    if (thread.rank != cluster.rank) switch_to(thread.rank);
    return threads[thread.flat_index];
  }
  void switch_to(int rank);
  int product_warp() const { return 3 * warps; }  // The agents of wgmma, a lane for each warp.
  bool knows(const Clock& clock, const Record& record) const {
    const uint64_t warp = uint64_t(record.block) * agents + record.warp;
    return clock.known(warp, record.lanes, record.time) == record.lanes;
  }
  Shadow& shadow(const Region& region) {
    return region.space == Space::shared ? shared_shadow : *global_shadow;
  }
  void raise(Clock& clock, int warp, uint32_t lanes, uint32_t time) const {
    clock.raise(clock_height, uint64_t(block) * agents + warp, lanes, time);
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

// accesses.cpp. An access that an instruction's emulation reports, made by `author`.
Space check_reported(Checker&, ThreadState&, const void* address, uint32_t bytes, bool writes,
                     Record author);

// asynchrony.cpp
int agent_warps(int warps);
void note(Thread&, const Event&);
void arrive_in_cluster(Thread&, bool releases);
void wait_for_cluster(Thread&);
void note_visit(Checker&, const ThreadState&, uint64_t address, int site);
void end_thread(Checker&);
void check_register(const Checker&, ThreadState&, const Access&, bool writes);
[[noreturn]] void report_unfinished(const Checker&, const std::string& deed, int site, Record);

// races.cpp
void record_reported(Checker&, ThreadState&, const Access&, bool writes, Record author);
// `other` is null for a read. For a write it is the value, new or old, that memory does not hold.
void record_access(Checker&, ThreadState&, const Access&, const void* other);
void finish_copy(Checker&, ThreadState&, const Access&);

// waits.cpp
Scheduler checking_scheduler();

// reports.cpp
[[noreturn]] void report_index(const Checker&, const ThreadState&, const Access&, int axis);
[[noreturn]] void report_outside(const Checker&, const ThreadState&, const Access&);
[[noreturn]] void report_misaligned(const Checker&, const ThreadState&, const Access&, int needed);
[[noreturn]] void report_early(const Checker&, const ThreadState&, const Access&);
[[noreturn]] void report_unset(const Checker&, const ThreadState&, const Access&);
[[noreturn]] void report_held(const Checker&, const ThreadState&, const Access&, int product_site);
[[noreturn]] void report_unfenced(const Checker&, const ThreadState&, const Access&, Record store);
[[noreturn]] void report_race(const Checker&, const ThreadState&, const Access&, Record earlier);
[[noreturn]] void report(const Checker&, int site, const char* kind, const std::string& problem,
                         const char* hint, int other_site = -1, const std::string& other = "");
std::string thread_text(const Checker&, int index);
std::string thread_and_block_text(const Checker&, int index);
std::string deadlock_text(const Checker&);

}  // namespace fr::check
