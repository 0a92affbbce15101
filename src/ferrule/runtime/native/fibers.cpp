#include "fibers.h"

// Saves the registers that a call must preserve, stores the stack pointer, and resumes another.
extern "C" void fr_switch_stack(void** save, void* resume, void* argument);

#ifdef __x86_64__
asm(R"(
.pushsection .text
.p2align 4
fr_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  mov %rdx, %rdi
  ret
.popsection
)");
constexpr int saved_words = 8, return_address_word = 6;
#else
asm(R"(
.pushsection .text
.p2align 4
fr_switch_stack:
  sub sp, sp, #160
  stp x19, x20, [sp]; stp x21, x22, [sp, #16]; stp x23, x24, [sp, #32]; stp x25, x26, [sp, #48]
  stp x27, x28, [sp, #64]; stp x29, x30, [sp, #80]; stp d8, d9, [sp, #96]
  stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
  mov x3, sp
  str x3, [x0]
  mov sp, x1
  ldp x19, x20, [sp]; ldp x21, x22, [sp, #16]; ldp x23, x24, [sp, #32]; ldp x25, x26, [sp, #48]
  ldp x27, x28, [sp, #64]; ldp x29, x30, [sp, #80]; ldp d8, d9, [sp, #96]
  ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
  add sp, sp, #160
  mov x0, x2
  ret
.popsection
)");
constexpr int saved_words = 20, return_address_word = 11;
#endif

namespace fr {
namespace {

constexpr int barrier_count = 16, max_warps = 32;
// An odd number of cache lines, so that the tops of the stacks fall in different cache sets.
constexpr int64_t spare_stack_bytes = 128 * 1024 + 5 * 64;

struct Block;

struct Fiber {
  Thread thread;  // First, so that a Thread is its Fiber.
  Block* block;
  void* stack;
  Fiber* next;
  uint32_t mask;
  WarpAction action;
  int votes;
  const void* awaited;
  bool has_arrived;  // At the cluster's barrier, since it last waited there.
  int64_t cluster_phase;
};

struct Queue {
  Fiber *first, *last;

  void push(Fiber& fiber) {
    fiber.next = nullptr;
    (first ? last->next : first) = &fiber;
    last = &fiber;
  }
  Fiber* pop() {
    Fiber* fiber = first;
    if (fiber) first = fiber->next;
    return fiber;
  }
};

struct Barrier {
  int arrived, expected, votes;
  Queue waiting;
};

struct Warp {
  uint32_t live, waiting;
  void* payloads[warp_size];
};

struct Cluster : Watch {
  const LaunchShape& shape;
  const CpuKernel& kernel;
  int live;
  void* main_stack;
  Queue ready, asleep;
  int arrived;
  int64_t phase;
  bool has_failed;
  void* paused_stack;  // Of the fiber that waits while the main stack looks for an interrupt.
  int64_t between_looks;

  // Runs other fibers until this one is ready again. With none ready, the cluster is over.
  void suspend(Fiber& fiber) {
    Fiber* next = ready.pop();
    if (next != &fiber) fr_switch_stack(&fiber.stack, next ? next->stack : main_stack, next);
  }

  void wake(const void* address) {
    Queue sleepers = asleep;
    asleep = {};
    while (Fiber* fiber = sleepers.pop()) (fiber->awaited == address ? ready : asleep).push(*fiber);
  }

  void open_if_complete() {
    if (!arrived || arrived < live) return;
    arrived = 0;
    ++phase;
    wake(this);
  }
};

struct Block {
  Cluster* cluster;
  int live;
  Barrier barriers[barrier_count];
  Warp warps[max_warps];

  void open_if_complete(Barrier& barrier) {
    if (!barrier.arrived || barrier.arrived < (barrier.expected ? barrier.expected : live)) return;
    while (Fiber* fiber = barrier.waiting.pop()) {
      fiber->votes = barrier.votes;
      cluster->ready.push(*fiber);
    }
    barrier = {};
  }

  // Ends the meeting that `member` waits in, if everyone is there.
  void meet_if_complete(Fiber& member) {
    Warp& warp = warps[member.thread.flat_index / warp_size];
    uint32_t present = member.mask & warp.live;
    if (present & ~warp.waiting) return;
    Fiber* lanes = &member - member.thread.lane();
    for (uint32_t rest = present; rest; rest &= rest - 1)
      if (lanes[ctz(rest)].action != member.action ||
          (lanes[ctz(rest)].mask & warp.live) != present)
        return;
    member.action(warp.payloads, present);
    warp.waiting &= ~present;
    for (uint32_t rest = present; rest; rest &= rest - 1) cluster->ready.push(lanes[ctz(rest)]);
  }

  void retire(Fiber& fiber) {
    --live;
    Warp& warp = warps[fiber.thread.flat_index / warp_size];
    warp.live &= ~(1u << fiber.thread.lane());
    Fiber* lanes = &fiber - fiber.thread.lane();
    for (uint32_t rest = warp.waiting; rest; rest &= (rest - 1) & warp.waiting)
      meet_if_complete(lanes[ctz(rest)]);
    for (Barrier& barrier : barriers) open_if_complete(barrier);
    --cluster->live;
    cluster->arrived -= fiber.has_arrived && fiber.cluster_phase == cluster->phase;
    cluster->open_if_complete();
  }
};

int arrive(Thread& thread, int id, int expected, bool waits, bool vote) {
  Fiber& fiber = (Fiber&)thread;
  Barrier& barrier = fiber.block->barriers[id & (barrier_count - 1)];
  ++barrier.arrived;
  barrier.votes += vote;
  barrier.expected = expected;
  if (waits) barrier.waiting.push(fiber);
  fiber.block->open_if_complete(barrier);
  if (waits) fiber.block->cluster->suspend(fiber);
  return fiber.votes;
}

void converge(Thread& thread, uint32_t mask, void* payload, WarpAction action) {
  Fiber& fiber = (Fiber&)thread;
  Warp& warp = fiber.block->warps[thread.flat_index / warp_size];
  fiber.mask = mask | 1u << thread.lane();
  fiber.action = action;
  warp.payloads[thread.lane()] = payload;
  warp.waiting |= 1u << thread.lane();
  fiber.block->meet_if_complete(fiber);
  fiber.block->cluster->suspend(fiber);
}

void yield(Thread& thread) {
  Fiber& fiber = (Fiber&)thread;
  fiber.block->cluster->ready.push(fiber);
  fiber.block->cluster->suspend(fiber);
}

void sleep(Thread& thread, const void* address) {
  Fiber& fiber = (Fiber&)thread;
  fiber.awaited = address;
  fiber.block->cluster->asleep.push(fiber);
  fiber.block->cluster->suspend(fiber);
}

void wake(Thread& thread, const void* address) { ((Fiber&)thread).block->cluster->wake(address); }

void refuse(Thread& thread, const char* problem) {
  Fiber& fiber = (Fiber&)thread;
  Cluster& cluster = *fiber.block->cluster;
  fail(FERRULE_KERNEL_FAULT, "%s: %s (thread %d of block (%d, %d, %d))", cluster.shape.kernel,
       problem, thread.flat_index, thread.block.x, thread.block.y, thread.block.z);
  cluster.has_failed = true;
  fr_switch_stack(&fiber.stack, cluster.main_stack, nullptr);
}

void arrive_in_cluster(Thread& thread, bool) {
  Fiber& fiber = (Fiber&)thread;
  Cluster& cluster = *fiber.block->cluster;
  thread.require(!fiber.has_arrived, "a thread arrives twice at the cluster's barrier");
  fiber.has_arrived = true;
  fiber.cluster_phase = cluster.phase;
  ++cluster.arrived;
  cluster.open_if_complete();
}

void wait_for_cluster(Thread& thread) {
  Fiber& fiber = (Fiber&)thread;
  thread.require(fiber.has_arrived, "a thread waits at the cluster's barrier without arriving");
  if (fiber.cluster_phase == fiber.block->cluster->phase) sleep(thread, fiber.block->cluster);
  fiber.has_arrived = false;
}

constexpr Scheduler scheduler{arrive,           converge, yield, sleep, wake, arrive_in_cluster,
                              wait_for_cluster, refuse};

// A host's callback may need more stack than a fiber has.
int64_t pause(Watch& watch) {
  Cluster& cluster = static_cast<Cluster&>(watch);
  fr_switch_stack(&cluster.paused_stack, cluster.main_stack, nullptr);
  return cluster.between_looks;
}

void run_fiber(Fiber& fiber) {
  Cluster& cluster = *fiber.block->cluster;
  cluster.kernel.run_thread(cluster.kernel.closure, fiber.thread);
  fiber.block->retire(fiber);
  cluster.suspend(fiber);
  __builtin_unreachable();
}

int thread_count(const LaunchShape& shape) {
  return int(shape.block[0] * shape.block[1] * shape.block[2]);
}

int64_t stack_bytes(const CpuKernel& kernel) {
  return spare_stack_bytes + ceildiv<int64_t>(kernel.local_bytes, 4096) * 4096;
}

}  // namespace

int64_t fiber_memory_bytes(const LaunchShape& shape, const CpuKernel& kernel) {
  return shape.cluster_size *
         (thread_count(shape) * (stack_bytes(kernel) + sizeof(Fiber)) + sizeof(Block));
}

int run_cluster_as_fibers(const LaunchShape& shape, const CpuKernel& kernel, Dim3 index,
                          char* shared, char* memory, int (*must_stop)(void*), void* launch) {
  const int threads = thread_count(shape), width = shape.block[0], height = shape.block[1];
  const int size = shape.cluster_size;
  Cluster cluster{{pause}, shape, kernel, size * threads};
  // Each thread counts for itself, and a statement may take the checker a hundred times as long.
  cluster.between_looks = max<int64_t>(statements_between_looks / 16 / cluster.live, 64);
  Fiber* fibers = (Fiber*)(memory + cluster.live * stack_bytes(kernel));
  Block* blocks = (Block*)(fibers + cluster.live);
  for (int rank = 0; rank < size; ++rank, shared += shared_region_bytes) {
    Block& block = blocks[rank] = {&cluster, threads};
    for (int flat = 0; flat < threads; ++flat) {
      void** stack = (void**)(memory += stack_bytes(kernel)) - saved_words;
      for (int word = 0; word < saved_words; ++word) stack[word] = nullptr;
      stack[return_address_word] = (void*)run_fiber;
      Dim3 position{flat % width, flat / width % height, flat / width / height};
      Dim3 at{index.x + rank, index.y, index.z};
      Thread thread{position, at, flat, shared, &scheduler, rank, size};
      thread.watch = &cluster;
      thread.until_look = cluster.between_looks;
      *fibers = {thread, &block, stack};
      cluster.ready.push(*fibers++);
      block.warps[flat / warp_size].live |= 1u << flat % warp_size;
    }
  }
  Fiber* first = cluster.ready.pop();
  fr_switch_stack(&cluster.main_stack, first->stack, first);
  while (void* paused = cluster.paused_stack) {
    FR_TRY(must_stop(launch));
    cluster.paused_stack = nullptr;
    fr_switch_stack(&cluster.main_stack, paused, nullptr);
  }
  if (cluster.live == 0) return FERRULE_OK;
  if (cluster.has_failed) return FERRULE_KERNEL_FAULT;
  for (; !blocks->live; ++blocks) ++index.x;
  return fail(FERRULE_KERNEL_FAULT,
              "%s: deadlock in block (%d, %d, %d), where %d threads wait at a barrier or a warp "
              "operation that the others never reach",
              shape.kernel, index.x, index.y, index.z, blocks->live);
}

}  // namespace fr
