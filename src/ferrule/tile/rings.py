"""Rings of stages in shared memory, through which copies run ahead of the work that needs them.

A ring keeps the order and the waits. What a stage holds, and where it lies, is its user's affair.
"""

from __future__ import annotations

from collections.abc import Callable

from ferrule import lang as T
from ferrule.lang.core.values import Index


@T.meta_class
class TmaRing:
    """Stages that a producer fills by TMA and consumers read, each at its own pace. For sm_90 on.

    `barriers` is shared uint64 memory of the shape (2, n), with n at least `stages`. Every thread
    makes the ring and has its own `stage`; a barrier for the CTA must follow `initialize`.
    """

    def __init__(self, barriers: T.Buffer, stages: Index) -> None:
        self.stages = stages
        self._barriers = barriers
        self.stage, self._parity = T.local_scalar("int32"), T.local_scalar("int32")
        self.stage = self._parity = T.int32(0)

    @T.inline
    def initialize(self, readers: Index) -> None:
        """Set up the barriers for `readers` calls of `release` on each stage."""
        if T.thread_id() < self.stages:
            T.ptx.mbarrier.init.shared.b64(self.barrier(T.thread_id()), 1)
            T.ptx.mbarrier.init.shared.b64(self._barriers.ptr_to([1, T.thread_id()]), readers)

    def barrier(self, stage: Index) -> T.Value:
        """The mbarrier that the copies into a stage signal."""
        return self._barriers.ptr_to([0, stage])

    def acquire(self) -> None:
        """The producer waits until the readers have released its stage, if they have had it."""
        T.cuda.mbarrier_wait(self._barriers.ptr_to([1, self.stage]), self._parity ^ 1)

    def expect(self, stage: Index, bytes: Index) -> None:
        """One thread of the producer says how many bytes of copies will complete a stage."""
        T.ptx.mbarrier.arrive.expect_tx.shared.b64(self.barrier(stage), T.uint32(bytes))

    def wait(self) -> None:
        """A consumer waits until its stage is complete."""
        T.cuda.mbarrier_wait(self.barrier(self.stage), self._parity)

    def release(self, stage: Index, pred: T.Value | bool = True, rank: Index | None = None) -> None:
        """One reader is done with a stage: in this CTA's ring, or that of a cluster's `rank`."""
        emptied = self._barriers.ptr_to([1, stage])
        if rank is None:
            T.ptx.mbarrier.arrive.shared.b64(emptied, pred=pred)
        else:
            theirs = T.cuda.map_shared_rank(emptied, rank)
            T.ptx["mbarrier.arrive.shared::cluster.b64"](theirs, pred=pred)

    @T.inline
    def advance(self) -> None:
        """Go on to the next stage."""
        self.stage += 1
        if self.stage == self.stages:
            self.stage = T.int32(0)
            self._parity ^= 1

    @T.inline
    def drain(self, steps: Index, work: Callable[[T.Value], None]) -> None:
        """A consumer's only use of the ring: `steps` times, it waits and calls `work(stage)`.

        This goes lap by lap, so a step has fewer instructions than with `wait` and `advance`.
        """
        parity, left = 0, steps
        while left > 0:
            for stage in T.serial(T.min(left, self.stages), unroll=False):
                T.cuda.mbarrier_wait(self.barrier(stage), parity)
                work(stage)
            parity, left = parity ^ 1, left - self.stages


@T.meta_class
class CopyRing:
    """Stages that threads fill for themselves by `cp.async`, `ahead` steps early. For sm_80 on.

    `fetch(step, stage)` starts the copies of one of `steps` steps. After `start`, each step calls
    `wait`, a barrier among the threads, `refill` and `advance`. If `ahead` is less than `stages`,
    `refill` can come before the step's work. Otherwise it follows that work and another barrier.
    Stages are numbered in multiples of `pitch`, so their size there makes `stage` an offset.
    """

    def __init__(
        self,
        stages: int,
        ahead: int,
        steps: Index,
        fetch: Callable[[T.Value, T.Value], None],
        pitch: Index = 1,
    ) -> None:
        T.static_assert(1 <= ahead <= stages, "a ring runs from 1 to `stages` steps ahead")
        self.stages, self._ahead, self._steps, self._fetch = stages, ahead, steps, fetch
        self._pitch = pitch
        self.stage = T.local_scalar("int32")
        self.stage = T.int32(0)

    @T.inline
    def start(self, fetch: Callable[[T.Value, T.Value], None] | None = None) -> None:
        """Start the copies of the first steps, by another function if one is given."""
        for step in T.serial(self._ahead, unroll=False):
            if step < self._steps:
                (fetch or self._fetch)(step, step * self._pitch)
            T.ptx.cp.async_.commit_group()

    def wait(self) -> None:
        """Wait for this thread's copies into its stage."""
        T.ptx.cp.async_.wait_group(self._ahead - 1)

    @T.inline
    def refill(self, step: T.Value) -> None:
        """During `step`, start the copies of the step that is `ahead` of it."""
        if step < self._steps - self._ahead:
            behind = self.stage - (self.stages - self._ahead) * self._pitch
            if self._ahead < self.stages and behind < 0:
                behind += self.stages * self._pitch
            self._fetch(step + self._ahead, behind)
        T.ptx.cp.async_.commit_group()

    def advance(self) -> None:
        """Go on to the next stage."""
        is_last = self.stage == (self.stages - 1) * self._pitch
        self.stage = T.Select(is_last, 0, self.stage + self._pitch)
