// Barriers, warp operations and loops that wait: whether threads meet properly, and what they
// learn.
#include "checker.h"

namespace fr::check {
namespace {

using Stage = ThreadState::Stage;

// A loop is endless once its thread has idled for a few rounds of this many turns.
constexpr int turns_per_round = 64, rounds_until_endless = 4;

bool has_ended(const ThreadState& thread) { return thread.stage >= Stage::returned; }

std::string operation(const Checker& checker, const ThreadState& thread) {
  return std::string("`") + checker.sites[thread.site].name + "`";
}

[[noreturn]] void report_skipped(const Checker& checker, const ThreadState& me, int other) {
  report(checker, me.site, "divergent barrier",
         thread_and_block_text(checker, me.index) + " waits at " + operation(checker, me) +
             ", which " + thread_text(checker, other) + " skips",
         "move it out of the branch or the loop; a thread that is not needed can `return`");
}

[[noreturn]] void report_split(const Checker& checker, const ThreadState& me, int other, int site) {
  const bool is_aligned = checker.sites[me.site].traits & warp_aligned;
  report(checker, me.site, "divergent barrier",
         thread_and_block_text(checker, me.index) + " waits at this " + operation(checker, me),
         is_aligned ? "all the lanes of a warp must reach the same one"
                    : "all the threads of a block must reach the same one; warps with different "
                      "roles can meet at T.ptx.barrier.sync",
         site, "while " + thread_text(checker, other) + " waits at another");
}

// The members learn what each of them knew. With `orders_memory`, that includes their accesses.
// Lanes and threads share their fences either way, as one often signals or polls for the rest.
void exchange(Checker& checker, int first_warp, int warps, uint32_t lanes, bool orders_memory) {
  auto for_each_member = [&](auto visit) {
    const int end = min<int>((first_warp + warps) * warp_size, checker.threads.size());
    for (int index = first_warp * warp_size; index < end; ++index)
      if (lanes & checker.threads[index].lane_bit()) visit(checker.threads[index]);
  };
  Knowledge all;
  uint32_t time = 0;
  for_each_member([&](ThreadState& member) {
    if (orders_memory) all.seen.join(member.knowledge.seen);
    all.follows_grid |= member.knowledge.follows_grid;
    all.fenced.join(member.knowledge.fenced);
    all.observed.join(member.knowledge.observed);
    time = max(time, member.time + 1);
  });
  for (int warp = first_warp; orders_memory && warp < first_warp + warps; ++warp)
    checker.raise(all.seen, warp, lanes, time);
  for_each_member([&](ThreadState& member) {
    if (has_ended(member)) return;
    member.stage = Stage::running;
    member.knowledge.follows_grid = all.follows_grid;
    if (all.fenced.block) member.knowledge.fenced = all.fenced;
    if (all.observed.block || all.observed.device) member.knowledge.observed = all.observed;
    if (orders_memory) member.knowledge.seen = all.seen, member.time = time;
  });
}

// The first thread to go on does this for all of them.
void leave_block_barrier(Checker& checker, const ThreadState& me) {
  const ThreadState* previous = nullptr;
  for (const ThreadState& other : checker.threads) {
    if (other.stage == Stage::at_end) report_skipped(checker, me, other.index);
    if (other.stage == Stage::returned) continue;
    if (previous && other.site != previous->site) {
      const uint32_t traits =
          checker.sites[other.site].traits | checker.sites[previous->site].traits;
      if (traits & block_barrier || (traits & warp_aligned && other.warp() == previous->warp()))
        report_split(checker, other, previous->index, previous->site);
    }
    previous = &other;
  }
  exchange(checker, 0, checker.warps, ~0u, true);
  checker.floor = me.time;
}

void check_same_count(const Checker& checker, const ThreadState& me, int other, int site,
                      int expected) {
  auto count = [](int n) { return n ? std::to_string(n) + " threads" : "the whole block"; };
  if (expected != me.expected)
    report(checker, me.site, "divergent barrier",
           thread_and_block_text(checker, me.index) + " expects " + count(me.expected) +
               " at barrier " + std::to_string(me.barrier),
           "give each group of threads a barrier of its own; `cta_sync` uses barrier 0", site,
           "while " + thread_text(checker, other) + " expects " + count(expected));
}

std::shared_ptr<Gathering> arrive(Checker& checker, ThreadState& me) {
  if (me.barrier < 0 || me.barrier >= barrier_count || me.expected < 0 || me.expected % warp_size)
    report(checker, me.site, "divergent barrier",
           thread_and_block_text(checker, me.index) + " waits for " + std::to_string(me.expected) +
               " threads at barrier " + std::to_string(me.barrier),
           "the barriers are 0 to 15, and count whole warps");
  std::shared_ptr<Gathering>& current = checker.gatherings[me.barrier];
  if (!current) current.reset(new Gathering{{}, 0, me.expected, me.index, me.site});
  std::shared_ptr<Gathering> gathering = current;
  check_same_count(checker, me, gathering->first_thread, gathering->first_site,
                   gathering->expected);
  if (!me.expected) return nullptr;
  ThreadState*& leader = gathering->leaders[me.warp()];
  int& site = gathering->leader_sites[me.warp()];
  if (!leader) leader = &me, site = me.site;
  if (site != me.site && checker.sites[me.site].traits & warp_aligned)
    report_split(checker, me, leader->index, site);
  // Lanes mostly know the same, and comparing with a clock that keeps changing would be slow.
  if (!me.knowledge.seen.is(gathering->last_seen))
    gathering->knowledge.seen.join(me.knowledge.seen);
  gathering->last_seen = me.knowledge.seen;
  gathering->knowledge.follows_grid |= me.knowledge.follows_grid;
  gathering->knowledge.fenced.join(me.knowledge.fenced);
  gathering->knowledge.observed.join(me.knowledge.observed);
  checker.raise(gathering->knowledge.seen, me.warp(), me.lane_bit(), ++me.time);
  if (++gathering->arrived == me.expected) current.reset();
  return gathering;
}

void resume(Thread& thread) {
  Checker& checker = Checker::of(thread);
  checker.stop_if_found(thread);
  checker.state(thread).active_round = checker.round;
}

int barrier(Thread& thread, int id, int expected, bool waits, bool vote) {
  guarded(thread, [&](Checker& checker, ThreadState& me) {
    me.barrier = id, me.expected = expected;
    me.gathering = arrive(checker, me);
    if (waits) me.stage = expected ? Stage::at_counted_barrier : Stage::at_block_barrier;
  });
  const int votes = Checker::of(thread).fibers->barrier(thread, id, expected, waits, vote);
  resume(thread);
  guarded(thread, [&](Checker& checker, ThreadState& me) {
    if (me.stage == Stage::at_block_barrier) {
      checker.gatherings[id].reset();
      leave_block_barrier(checker, me);
    }
    if (me.stage == Stage::at_counted_barrier) me.knowledge = me.gathering->knowledge;
    me.gathering.reset();
    me.stage = Stage::running;
  });
  return votes;
}

// The first lane to go on does this for all of them.
void leave_warp_meeting(Checker& checker, const ThreadState& me) {
  const int first = me.warp() * warp_size;
  const int lanes = min<int>(warp_size, checker.threads.size() - first);
  const uint32_t traits = checker.sites[me.site].traits;
  auto is_absent = [&](int lane) {
    return lane >= lanes || has_ended(checker.threads[first + lane]);
  };
  auto report_absent = [&](const ThreadState& waiter, int lane) {
    report(checker, waiter.site, "divergent barrier",
           thread_and_block_text(checker, waiter.index) + " needs lane " + std::to_string(lane) +
               " for " + operation(checker, waiter) + ", but that lane " +
               (lane < lanes ? "has returned" : "does not exist"),
           "keep whole warps running, and let the spare lanes bring a neutral value");
  };
  for (uint32_t rest = me.mask; rest; rest &= rest - 1) {
    const int lane = ctz(rest);
    if (lane < lanes && checker.threads[first + lane].stage == Stage::at_end)
      report_skipped(checker, me, first + lane);
    if (is_absent(lane)) {
      if (traits & warp_aligned) report_absent(me, lane);
      continue;
    }
    const ThreadState& other = checker.threads[first + lane];
    if (traits & warp_aligned && other.site != me.site)
      report_split(checker, me, other.index, other.site);
    // The runtime lets a vote meet a `warp_sync`, which a GPU does not.
    if ((traits ^ checker.sites[other.site].traits) & warp_barrier)
      report(checker, me.site, "divergent barrier",
             thread_and_block_text(checker, me.index) + " waits at " + operation(checker, me),
             "the lanes of a mask must all run the same kind of operation", other.site,
             "while " + thread_text(checker, other.index) + " waits at " +
                 operation(checker, other));
    const int source = other.source_lane;
    if (source >= 0 && me.mask >> source & 1 && is_absent(source)) report_absent(other, source);
  }
  exchange(checker, me.warp(), 1, me.mask, traits & warp_barrier);
}

void converge(Thread& thread, uint32_t mask, void* payload, WarpAction action) {
  guarded(thread, [&](Checker& checker, ThreadState& me) {
    if (!(mask & me.lane_bit()))
      report(checker, me.site, "divergent barrier",
             thread_and_block_text(checker, me.index) + " takes part in " + operation(checker, me) +
                 ", but the mask leaves its lane out",
             "name every lane that runs it, or keep the others out with a branch");
    me.stage = Stage::at_warp_meeting;
    me.mask = mask;
  });
  Checker::of(thread).fibers->converge(thread, mask, payload, action);
  resume(thread);
  guarded(thread, [&](Checker& checker, ThreadState& me) {
    if (me.stage == Stage::at_warp_meeting) leave_warp_meeting(checker, me);
  });
}

void yield(Thread& thread) {
  Checker::of(thread).fibers->yield(thread);
  resume(thread);
}

void sleep(Thread& thread, const void* address) {
  Checker::of(thread).fibers->sleep(thread, address);
  resume(thread);
}

void wake(Thread& thread, const void* address) {
  Checker::of(thread).fibers->wake(thread, address);
}

void refuse(Thread& thread, const char* problem) {
  guarded(thread, [&](Checker& checker, ThreadState& me) {
    report(checker, me.site, "invalid operand",
           thread_and_block_text(checker, me.index) + ": " + problem,
           "on a GPU this is an illegal instruction, or a hang");
  });
}

// Threads take turns, so one that has not run for a whole round is blocked.
void end_round(Checker& checker, const ThreadState& me, int site) {
  bool is_hopeless = true;
  auto consider = [&](const std::vector<ThreadState>& threads) {
    for (const ThreadState& other : threads)
      is_hopeless &= has_ended(other) || other.active_round < checker.round ||
                     other.idle_round == checker.round;
  };
  consider(checker.threads);
  for (const ClusterMember& member : checker.cluster.members) consider(member.threads);
  checker.hopeless_rounds = is_hopeless ? checker.hopeless_rounds + 1 : 0;
  ++checker.round;
  if (checker.hopeless_rounds >= rounds_until_endless)
    report(checker, site, "deadlock",
           thread_and_block_text(checker, me.index) +
               " never leaves this loop: no thread that can run changes what it depends on",
           "a block can wait only for blocks that started before it; take the order from an "
           "atomic counter");
}

}  // namespace

Scheduler checking_scheduler() {
  return {barrier, converge, yield, sleep, wake, arrive_in_cluster, wait_for_cluster, refuse, note};
}

void approach(Thread& thread, int site, int source_lane) {
  ThreadState& me = Checker::of(thread).state(thread);
  me.site = site;
  me.source_lane = source_lane;
}

void undefined_value(Thread& thread, int site, int shuffle_site, int source_lane) {
  guarded(thread, [&](Checker& checker, ThreadState& me) {
    report(checker, site, "undefined value",
           thread_and_block_text(checker, me.index) + " uses a value that no lane has sent",
           "a shuffle can read only the lanes in its mask; name that lane and let it take part, "
           "or leave the value unused",
           shuffle_site,
           std::string("this `") + checker.sites[shuffle_site].name + "` read it from lane " +
               std::to_string(source_lane) + ", which is outside its mask");
  });
}

void reach_end(Thread& thread) { Checker::of(thread).state(thread).stage = Stage::at_end; }

void check_turn(Thread& thread, int site, uint64_t state, uint64_t& last_state,
                uint64_t& idle_turns) {
  state += Checker::of(thread).changes;
  idle_turns = std::exchange(last_state, state) == state ? idle_turns + 1 : 0;
  if (!idle_turns) return;
  guarded(thread, [&](Checker& checker, ThreadState& me) {
    if (std::exchange(me.idle_round, checker.round) != checker.round) me.idle_turns = 0;
    if (idle_turns == 1) checker.hopeless_rounds = me.idle_turns = 0;
    // The first thread to finish a round ends it for all.
    if (++me.idle_turns == turns_per_round) end_round(checker, me, site);
  });
  yield(thread);
}

}  // namespace fr::check
