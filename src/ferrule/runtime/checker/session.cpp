// One run of checked host code: its memory, and its launches.
#include "checker.h"
#include "runtime/native/support.h"

namespace fr::check {
namespace {

// A host may run the two halves of a plugin as two calls. The second needs to know which bytes of
// the workspace the first has set.
struct FirstHalf {
  const Site* program;
  const char* workspace;
  std::unique_ptr<Shadow> shadow;
};
thread_local FirstHalf first_half;

void begin_cluster(Checker& checker, const Thread& first) {
  const int64_t* grid = checker.shape->grid;
  const Dim3 at = first.block;
  const int size = first.cluster_size, threads = checker.threads.size();
  checker.block = uint32_t((at.z * grid[1] + at.y) * grid[0] + at.x);
  *checker.has_run = true;
  checker.floor = checker.hopeless_rounds = 0;
  checker.shared_shadow.reset();
  checker.shared_publications.clear();
  for (auto& gathering : checker.gatherings) gathering.reset();
  for (ThreadState& thread : checker.threads) {
    thread.stage = ThreadState::running;
    thread.time = thread.bulk_groups = thread.product_groups = 0;
    thread.cluster_arrivals = thread.cluster_waits = 0;
    thread.knowledge = {};
    thread.knowledge.follows_grid = !checker.starts_early;
    thread.copies.clear();
    thread.held.clear();
  }
  checker.cluster = {0, uint64_t(first.shared), std::vector<ClusterMember>(size)};
  for (int rank = 0; rank < size; ++rank) {
    checker.cluster.members[rank].live = threads;
    if (rank) checker.cluster.members[rank].threads = checker.threads;
  }
}

void run_thread(const void* closure, Thread& thread) {
  Checker& checker = *(Checker*)closure;
  checker.fibers = thread.scheduler;
  thread.scheduler = &checker;
  checker.stop_if_found(thread);
  if (thread.flat_index == 0 && thread.rank == 0)
    guarded(thread, [&](Checker&, ThreadState&) { begin_cluster(checker, thread); });
  checker.kernel->run_thread(checker.kernel->closure, thread);
  ThreadState& me = checker.state(thread);
  if (me.stage != ThreadState::at_end) me.stage = ThreadState::returned;
  ++checker.changes;
  guarded(thread, [&](Checker&, ThreadState&) { end_thread(checker); });
}

// Arguments may overlap, so what counts is the memory that is written, whatever its name.
void choose_tracked_regions(Checker& checker) {
  for (Region& region : checker.regions) {
    region.is_tracked = region.space == Space::shared;
    for (int origin : checker.written_origins) {
      const Region& written = origin == unknown_origin ? region : checker.regions[origin];
      region.is_tracked |= region.start - written.start < written.bytes ||
                           written.start - region.start < region.bytes;
    }
    region.is_constant &= !region.is_tracked;
  }
  checker.written_origins.clear();
}

bool launch(Checker& checker, const LaunchShape& shape, const CpuKernel& kernel) {
  Frame& frame = checker.frame;
  int64_t threads = 1;
  uint64_t blocks = 1;
  // The runtime refuses a shape that is too large, before any thread runs.
  for (int axis = 0; axis < 3; ++axis) {
    threads = min<int64_t>(threads * min<uint64_t>(shape.block[axis], 1024), 1024);
    blocks = min<uint64_t>(blocks * min<uint64_t>(shape.grid[axis], ~0u), ~0u);
  }
  checker.threads.resize(threads);
  for (int index = 0; index < threads; ++index) checker.threads[index].index = index;
  checker.warps = ceildiv<int>(threads, warp_size);
  const bool has_agents = std::exchange(checker.has_agents, false);
  checker.agents = has_agents ? agent_warps(checker.warps) : checker.warps;
  checker.cluster = {};
  checker.clock_height = Clock::height_for(max<uint64_t>(blocks * checker.agents, 1));
  choose_tracked_regions(checker);

  CpuKernel wrapped = kernel;
  wrapped.closure = &checker;
  wrapped.run_thread = run_thread;
  checker.kernel = &kernel;
  checker.shape = &shape;
  const int multiprocessors = std::exchange(frame.multiprocessors, 1);
  const bool succeeded = checker.runtime->launch_cpu(frame, shape, wrapped);
  frame.multiprocessors = multiprocessors;
  // After a failed assert, whatever else goes wrong may be only its consequence.
  if (frame.status == FERRULE_KERNEL_FAULT) {
    if (checker.finding.empty()) {
      int rank = 0;
      while (!checker.cluster.members[rank].live) ++rank;
      checker.switch_to(rank);
      checker.finding = deadlock_text(checker);
    }
    fail(frame.status, "%s", checker.finding.c_str());
  }
  checker.shape = nullptr;
  checker.global_shadow->forget_accesses();
  checker.global_publications.clear();
  return succeeded;
}

bool launch_checked(Frame& frame, const LaunchShape& shape, const CpuKernel& kernel) {
  if (frame.status) return false;
  try {
    return launch(*const_cast<Checker*>(static_cast<const Checker*>(frame.services)), shape,
                  kernel);
  } catch (...) {
    frame.status = fail(FERRULE_OUT_OF_MEMORY, "the checker is out of memory");
    return false;
  }
}

}  // namespace

Checker::Checker(Frame& frame, const Site* sites, int origin_count)
    : Scheduler(checking_scheduler()),
      Services(*frame.services),
      frame(frame),
      runtime(frame.services),
      sites(sites),
      regions(origin_count) {
  launch_cpu = launch_checked;
  host_thread.scheduler = this;
  if (frame.phase == FERRULE_PHASE_DATA && first_half.program == sites &&
      first_half.workspace == frame.workspace)
    global_shadow = std::move(first_half.shadow);
  knows_first_half = bool(global_shadow);
  if (!global_shadow) global_shadow = std::make_unique<Shadow>();
}

void Checker::stop(Thread& thread, const char* text) {
  if (finding.empty()) finding = text;
  if (!shape) return frame.fail(FERRULE_KERNEL_FAULT, finding.c_str());
  fibers->refuse(thread, "");
}

void Checker::switch_to(int rank) {
  for (int swapped : {cluster.rank, rank}) {
    ClusterMember& member = cluster.members[swapped];
    std::swap(floor, member.floor);
    std::swap(threads, member.threads);
    std::swap(gatherings, member.gatherings);
  }
  block += rank - std::exchange(cluster.rank, rank);
}

Session::Session(Frame& frame, const Site* sites, int origin_count)
    : checker_(new Checker(frame, sites, origin_count)) {
  frame.services = checker_;
}

Session::~Session() {
  Frame& frame = checker_->frame;
  frame.services = checker_->runtime;
  if (frame.phase == FERRULE_PHASE_SIZES)
    first_half = {checker_->sites, frame.workspace, std::move(checker_->global_shadow)};
  delete checker_;
}

Thread& Session::thread() { return checker_->host_thread; }

void Session::will_launch(bool* has_run, bool starts_early) {
  checker_->has_run = has_run;
  checker_->starts_early = starts_early;
}

void Session::will_write(int origin) { checker_->written_origins.push_back(origin); }

void Session::will_use_agents() { checker_->has_agents = true; }

void Session::tensor(int origin, int slot, Content content) {
  const Frame& frame = checker_->frame;
  Region& region = checker_->regions[origin] = {Space::global, uint64_t(frame.slots[slot].data)};
  const bool is_given = content == Content::constant || content == Content::input;
  region.is_constant = content == Content::constant;
  region.bytes = is_given ? frame.bytes(slot) : frame.capacities[slot];
  // The host may have moved an output of the first half.
  region.starts_set = is_given || (content == Content::output && frame.phase == FERRULE_PHASE_DATA);
}

void Session::workspace(int origin, void* data, int64_t bytes) {
  const Frame& frame = checker_->frame;
  Region& region = checker_->regions[origin] = {Space::global, uint64_t(data), uint64_t(bytes)};
  // Host code runs whole for each half, but only one of them uses an allocation first.
  if (frame.phase == FERRULE_PHASE_ALL || frame.half == (frame.phase == FERRULE_PHASE_DATA))
    checker_->global_shadow->unset(region.start, region.bytes);
  else
    region.starts_set = !checker_->knows_first_half;
}

}  // namespace fr::check
