// Hopper's asynchronous instructions, and clusters.
//
// Work that runs beside the threads is done by an agent, which has a lane in the clocks as a thread
// does. Its time is the number of a group or of an mbarrier's phase, and a wait makes that known.
#include "checker.h"

namespace fr::check {
namespace {

using std::string;

constexpr int barrier_warps = 8;

Record agent(uint32_t block, int warp, int lane, uint32_t time, int site) {
  return {block, time, 1u << lane, uint32_t(site), uint32_t(warp)};
}

Record own_record(const Checker& checker, const ThreadState& me, int site) {
  return agent(checker.block, me.warp(), me.index % warp_size, me.time, site);
}

// A thread's bulk groups have one agent for their reads, and one for their writes.
Record group_agent(const Checker& checker, const ThreadState& me, bool writes, uint32_t time) {
  return agent(checker.block, (1 + writes) * checker.warps + me.warp(), me.index % warp_size, time,
               me.site);
}

Record product_agent(const Checker& checker, const ThreadState& me, uint32_t time) {
  return agent(checker.block, checker.product_warp(), me.warp(), time, me.site);
}

void raise(const Checker& checker, Clock& clock, const Record& until) {
  clock.raise(checker.clock_height, uint64_t(until.block) * checker.agents + until.warp,
              until.lanes, until.time);
}

void tell(const Checker& checker, ThreadState& me, Knowledge& barrier) {
  barrier.seen.join(checker.release(me));
  barrier.follows_grid |= me.knowledge.follows_grid;
}

void learn(ThreadState& me, const Knowledge& barrier) {
  me.knowledge.seen.join(barrier.seen);
  me.knowledge.follows_grid |= barrier.follows_grid;
}

// A relaxed cluster barrier orders no accesses, but it does tell what has started and ended.
bool is_past(const Checker& checker, const ThreadState& me, const Deed& deed) {
  return me.cluster_waits > deed.cluster_arrivals || checker.knows(me.knowledge.seen, deed.record);
}

string acts(const Checker& checker, const ThreadState& me, int site) {
  return thread_and_block_text(checker, me.index) + " runs `" + checker.sites[site].name + "`";
}

void visit(Checker& checker, const ThreadState& me, int rank, Record record) {
  ClusterMember& owner = checker.cluster.members[rank];
  if (rank != checker.cluster.rank && !me.cluster_waits)
    report(checker, record.site, "absent block",
           thread_and_block_text(checker, me.index) +
               " reaches into a block of its cluster that may not have started",
           "put T.cuda.cluster_sync() before this");
  if (!owner.live)
    report(checker, record.site, "absent block",
           thread_and_block_text(checker, me.index) +
               " reaches into a block of its cluster that has ended",
           "end the kernel with T.cuda.cluster_sync()");
  owner.visits[{record.block, uint32_t(record.warp), record.lanes}] = {record, me.cluster_arrivals};
}

BarrierState& find_barrier(Checker& checker, const ThreadState& me, const void* address) {
  auto found = checker.cluster.barriers.find(address);
  if (found == checker.cluster.barriers.end())
    report(checker, me.site, "uninitialised read",
           acts(checker, me, me.site) + " on an mbarrier that nothing has initialised",
           "let one thread run mbarrier.init, and put a barrier after that");
  const Deed& start = found->second.start;
  const bool is_own = start.record.block == checker.block && start.record.warp == me.warp() &&
                      start.record.lanes == me.lane_bit();
  if (!is_own && !is_past(checker, me, start))
    report(checker, me.site, "data race", acts(checker, me, me.site),
           "put T.cuda.cta_sync() between them, or T.cuda.cluster_sync() for another block's",
           start.record.site, "but nothing orders that after the mbarrier's initialisation");
  return found->second;
}

void start_barrier(Checker& checker, ThreadState& me, const void* address) {
  check_reported(checker, me, address, 8, true, own_record(checker, me, me.site));
  auto [place, is_new] = checker.cluster.barriers.try_emplace(address);
  if (is_new) {
    int& count = checker.cluster.members[checker.cluster.rank].barrier_count;
    if (count == barrier_warps * warp_size)
      report(checker, me.site, "too many barriers", "the checker follows 256 mbarriers in a block",
             "use each for several phases");
    place->second.phase = agent(checker.block, checker.product_warp() + 1 + count / warp_size,
                                count % warp_size, 0, 0);
    ++count;
  }
  place->second.start = {own_record(checker, me, me.site), me.cluster_arrivals};
}

void copy(Checker& checker, ThreadState& me, const Event& event) {
  const bool writes = event.kind == Event::copy_writes;
  Record record = group_agent(checker, me, writes, me.bulk_groups);
  if (event.barrier) {
    BarrierState& barrier = checker.cluster.barriers.at(event.barrier);
    barrier.arrived.follows_grid |= me.knowledge.follows_grid;
    record = barrier.phase;
  }
  record.site = me.site;
  if (check_reported(checker, me, event.address, event.count, writes, record) == Space::shared)
    visit(checker, me, checker.cluster.rank_at(uint64_t(event.address)), record);
}

void hear(Checker& checker, ThreadState& me, const Event& event) {
  Clock& seen = me.knowledge.seen;
  auto before = [&](uint32_t groups) { return groups - min(groups, event.count); };
  switch (event.kind) {
    case Event::barrier_starts:
      return start_barrier(checker, me, event.address);
    case Event::uses_barrier:
      return (void)find_barrier(checker, me, event.address);
    case Event::arrives:
      note_visit(checker, me, uint64_t(event.address), me.site);
      return tell(checker, me, find_barrier(checker, me, event.address).arrived);
    case Event::phase_ends: {
      BarrierState& barrier = checker.cluster.barriers.at(event.address);
      ++barrier.phase.time, ++checker.changes;
      raise(checker, barrier.arrived.seen, barrier.phase);
      barrier.ended = barrier.arrived;
      return;
    }
    case Event::passes:
      return learn(me, find_barrier(checker, me, event.address).ended);
    case Event::copy_reads:
    case Event::copy_writes:
      return copy(checker, me, event);
    case Event::commits_copies:
      return (void)++me.bulk_groups;
    case Event::awaits_copies:
      raise(checker, seen, group_agent(checker, me, true, before(me.bulk_groups)));
      [[fallthrough]];
    case Event::awaits_copy_reads:
      return raise(checker, seen, group_agent(checker, me, false, before(me.bulk_groups)));
    case Event::product_reads:
      return (void)check_reported(checker, me, event.address, event.count, false,
                                  product_agent(checker, me, me.product_groups));
    case Event::commits_products:
      return (void)++me.product_groups;
    case Event::awaits_products:
      for (auto held = me.held.begin(); held != me.held.end();)
        held = held->second.group < before(me.product_groups) ? me.held.erase(held) : ++held;
      return raise(checker, seen, product_agent(checker, me, before(me.product_groups)));
    case Event::fences_proxy:
      return checker.cluster.proxy_fenced.join(checker.release(me));
  }
}

}  // namespace

int agent_warps(int warps) { return 3 * warps + 1 + barrier_warps; }

void note(Thread& thread, const Event& event) {
  guarded(thread, [&](Checker& checker, ThreadState& me) { hear(checker, me, event); });
}

void arrive_in_cluster(Thread& thread, bool releases) {
  guarded(thread, [&](Checker& checker, ThreadState& me) {
    Knowledge& arrived = checker.cluster.arrived[me.cluster_arrivals++];
    if (releases) tell(checker, me, arrived);
  });
  Checker::of(thread).fibers->arrive_in_cluster(thread, releases);
}

void wait_for_cluster(Thread& thread) {
  Checker::of(thread).fibers->wait_for_cluster(thread);
  guarded(thread, [&](Checker& checker, ThreadState& me) {
    learn(me, checker.cluster.arrived[me.cluster_waits++]);
  });
}

void note_visit(Checker& checker, const ThreadState& me, uint64_t address, int site) {
  const int rank = checker.cluster.rank_at(address);
  if (rank != checker.cluster.rank) visit(checker, me, rank, own_record(checker, me, site));
}

void end_thread(Checker& checker) {
  ClusterMember& block = checker.cluster.members[checker.cluster.rank];
  if (--block.live) return;
  for (const auto& [who, deed] : block.visits) {
    bool is_over = false;
    for (const ThreadState& thread : checker.threads)
      is_over = is_over || is_past(checker, thread, deed);
    if (is_over) continue;
    const bool is_copy = deed.record.warp >= checker.warps;
    report(checker, deed.record.site, "absent block",
           thread_and_block_text(checker, 0) + " and the rest of that block may end while this " +
               (is_copy ? "copy" : "access by another block") + " uses their shared memory",
           is_copy ? "wait for the copy before the kernel ends"
                   : "end the kernel with T.cuda.cluster_sync()");
  }
}

void issue_product(Thread& thread, bool is_issuing) {
  Checker::of(thread).state(thread).is_issuing = is_issuing;
}

void check_register(const Checker& checker, ThreadState& me, const Access& access, bool writes) {
  if (me.is_issuing) {
    if (access.bytes == 4) me.held[access.address] = {me.product_groups, access.site, writes};
    return;
  }
  for (auto held = me.held.lower_bound(access.address - 3);
       held != me.held.end() && held->first < access.address + access.bytes; ++held)
    if (writes || held->second.is_sum) report_held(checker, me, access, held->second.site);
}

void report_unfinished(const Checker& checker, const string& deed, int site, Record earlier) {
  const bool is_product = earlier.warp == checker.product_warp();
  const char* hint =
      is_product ? "commit the wgmma and wait for its group, in each warp, before this"
      : earlier.warp > checker.product_warp()
          ? "wait for this phase of the copy's mbarrier first"
          : "commit the copy's group, and wait for it with cp.async.bulk.wait_group first";
  report(checker, site, is_product ? "unfinished wgmma" : "unfinished copy", deed, hint,
         earlier.site, "while this may still be using that place");
}

}  // namespace fr::check
