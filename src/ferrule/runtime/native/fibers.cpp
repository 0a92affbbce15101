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

struct Block {
  const CpuKernel& kernel;
  Fiber* fibers;
  int live;
  void* main_stack;
  Queue ready;
  Barrier barriers[barrier_count];
  Warp warps[max_warps];

  // Runs other fibers until this one is ready again. With none ready, the block is over.
  void suspend(Fiber& fiber) {
    Fiber* next = ready.pop();
    if (next != &fiber) fr_switch_stack(&fiber.stack, next ? next->stack : main_stack, next);
  }

  void open_if_complete(Barrier& barrier) {
    if (!barrier.arrived || barrier.arrived < (barrier.expected ? barrier.expected : live)) return;
    while (Fiber* fiber = barrier.waiting.pop()) {
      fiber->votes = barrier.votes;
      ready.push(*fiber);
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
    for (uint32_t rest = present; rest; rest &= rest - 1) ready.push(lanes[ctz(rest)]);
  }

  void retire(Fiber& fiber) {
    --live;
    Warp& warp = warps[fiber.thread.flat_index / warp_size];
    warp.live &= ~(1u << fiber.thread.lane());
    Fiber* lanes = &fiber - fiber.thread.lane();
    for (uint32_t rest = warp.waiting; rest; rest &= (rest - 1) & warp.waiting)
      meet_if_complete(lanes[ctz(rest)]);
    for (Barrier& barrier : barriers) open_if_complete(barrier);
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
  if (waits) fiber.block->suspend(fiber);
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
  fiber.block->suspend(fiber);
}

void yield(Thread& thread) {
  Fiber& fiber = (Fiber&)thread;
  fiber.block->ready.push(fiber);
  fiber.block->suspend(fiber);
}

constexpr Scheduler scheduler{arrive, converge, yield};

void run_fiber(Fiber& fiber) {
  Block& block = *fiber.block;
  block.kernel.run_thread(block.kernel.closure, fiber.thread);
  block.retire(fiber);
  block.suspend(fiber);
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
  return thread_count(shape) * (stack_bytes(kernel) + sizeof(Fiber));
}

bool run_block_as_fibers(const LaunchShape& shape, const CpuKernel& kernel, Dim3 index,
                         char* shared, char* memory) {
  const int threads = thread_count(shape), width = shape.block[0], height = shape.block[1];
  Block block{kernel, (Fiber*)(memory + threads * stack_bytes(kernel)), threads};
  for (int flat = 0; flat < threads; ++flat) {
    void** stack = (void**)(memory + (flat + 1) * stack_bytes(kernel)) - saved_words;
    for (int word = 0; word < saved_words; ++word) stack[word] = nullptr;
    stack[return_address_word] = (void*)run_fiber;
    Dim3 position{flat % width, flat / width % height, flat / width / height};
    block.fibers[flat] = {{position, index, flat, shared, &scheduler}, &block, stack};
    block.ready.push(block.fibers[flat]);
    block.warps[flat / warp_size].live |= 1u << flat % warp_size;
  }
  Fiber* first = block.ready.pop();
  fr_switch_stack(&block.main_stack, first->stack, first);
  if (block.live == 0) return true;
  fail(FERRULE_KERNEL_FAULT,
       "%s: deadlock in block (%d, %d, %d), where %d threads wait at a barrier or a warp operation "
       "that the others never reach",
       shape.kernel, index.x, index.y, index.z, block.live);
  return false;
}

}  // namespace fr
