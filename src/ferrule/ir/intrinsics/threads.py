"""Thread indices, barriers, warp collectives and atomics."""

from __future__ import annotations

from ferrule.ir.intrinsic import Access, Intrinsic, Sync

# The hardware's limits, which the runtime enforces on the CPU too.
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)


def _index(name: str, cuda: str, cpu: str) -> tuple[Intrinsic, ...]:
    return tuple(
        Intrinsic(f"{name}_{axis}", f"int({cuda}.{axis})", f"thread.{cpu}.{axis}", where="device")
        for axis in "xyz"
    )


THREAD_INDEX = _index("thread_index", "threadIdx", "index")
BLOCK_INDEX = _index("block_index", "blockIdx", "block")
# The language replaces this by the indices above once it knows the shape of the block.
FLAT_THREAD_INDEX = Intrinsic("flat_thread_index", "", "", where="device")


def _collective(name: str, cuda: str, cpu: str, sync: Sync | None = None) -> Intrinsic:
    return Intrinsic(name, cuda, cpu, waits=True, where="device", sync=sync)


BLOCK_BARRIER = _collective("cta_sync", "__syncthreads()", "thread.sync()", "block_barrier")
BLOCK_ANY = _collective(
    "syncthreads_or", "$0 = __syncthreads_or($1)", "$0 = thread.count($1) > 0", "block_barrier"
)
BLOCK_ALL = _collective(
    "syncthreads_and",
    "$0 = __syncthreads_and($1)",
    "$0 = thread.count(!($1)) == 0",
    "block_barrier",
)
WARP_BARRIER = _collective(
    "warp_sync", "__syncwarp($0)", "fr::ballot(thread, $0, true)", "warp_barrier"
)
BALLOT = _collective("ballot_sync", "$0 = __ballot_sync($1, $2)", "$0 = fr::ballot(thread, $1, $2)")
# Only `elect.sync` tells the assembler that one lane runs on. Otherwise it wraps each TMA copy in a
# loop over the lanes.
ELECT = _collective(
    "elect_sync",
    "if constexpr (__CUDA_ARCH__ >= 900) "
    'asm volatile("{ .reg .pred p; elect.sync _|p, %1; selp.b32 %0, 1, 0, p; }" '
    ': "=r"($0) : "r"($1)); '
    "else $0 = __ffs(__ballot_sync($1, true)) == ($2) + 1",
    "$0 = __builtin_ctz(fr::ballot(thread, $1, true)) == ($2)",
)
SHUFFLES = {
    mode: _collective(
        f"shuffle_{mode}",
        f"$0 = fr::shuffle<fr::Shuffle::{mode}>($1, $2, $3, $4)",
        f"$0 = fr::shuffle<fr::Shuffle::{mode}>(thread, $1, $2, $3, $4)",
    )
    for mode in ("index", "up", "down", "butterfly")
}
ACTIVE_MASK = _collective(
    "activemask", "$0 = __activemask()", "$0 = fr::active_mask(thread, __LINE__)"
)
# Lets other threads run on the CPU, in a loop that may be waiting for one of them.
YIELD = _collective("yield", "", "thread.yield()")

FENCE = Intrinsic(
    "thread_fence",
    "__threadfence()",
    "__atomic_thread_fence(__ATOMIC_SEQ_CST)",
    where="device",
    sync="fence",
)


def _atomic(name: str, operands: str) -> Intrinsic:
    text = f"$0 = fr::{name}({operands})"
    return Intrinsic(name, text, text, accesses=(Access(0, "atomic"),), where="device")


ATOMIC_ADD = _atomic("atomic_add", "$1, $2")
ATOMIC_CAS = _atomic("atomic_cas", "$1, $2, $3")
ATOMIC_EXCHANGE, ATOMIC_MIN, ATOMIC_MAX, ATOMIC_AND, ATOMIC_OR, ATOMIC_XOR = (
    _atomic(f"atomic_{name}", "$1, $2") for name in ("exch", "min", "max", "and", "or", "xor")
)

# On the CPU, a thread that sleeps lets the others run.
SLEEP = _collective("nano_sleep", "__nanosleep($0)", "thread.yield()")
CLOCK = Intrinsic("clock64", "$0 = clock64()", "$0 = fr::nanoseconds()", where="device")
PRINT = Intrinsic("printf", "printf($*)", "fr::print($*)")
