"""Random kernels that loop, slice and have side effects, against the same source run as Python."""

import numpy as np
import pytest
from kernel_support import define, run

from ferrule import KernelError
from ferrule import lang as T

ROWS, CELLS = 32, 6


class Kernels:
    """Makes bodies in which `cells` is a row of memory, `a`, `b`, `i` and `j` are variables, `s` is
    a float literal, and `log` is a Python list."""

    def __init__(self, rng):
        self.rng = rng

    def pick(self, *items):
        return items[self.rng.integers(len(items))]

    def small(self):
        name = self.pick("a", "b", "i", "j", f"cells[{self.rng.integers(CELLS)}]")
        return self.pick(f"I({name}) % 17 - 8", f"I({name}) & 7", str(self.rng.integers(-7, 8)))

    def view(self, depth=2):
        if depth == 0:
            return "cells"
        start, stop = self.small(), self.small()
        part = self.pick(f"{start}:{stop}", f"{start}:", f":{stop}", f"{start}:{start} + 3")
        return f"{self.view(self.rng.integers(depth))}[{part}{self.pick('', '', ':2')}]"

    def test(self):
        limit, each = self.small(), f"for k in range({self.rng.integers(4)})"
        return self.pick(
            f"a < {limit}",
            f"{limit} < bump(cells) < b",
            f"any(bump(cells) + k > {limit} {each})",
            f"all(cells[k] > {limit} or bump(cells) > 2 {each})",
            f"I({limit}) in (bump(cells) - k {each})",
            f"I({limit}) not in cells",
            f"len({self.view()}) > 1",
        )

    def value(self):
        return self.pick(
            f"I(len({self.view()}))",
            f"total({self.view()})",
            "I(i) * 5 + I(j)",
            f"I({self.test()})",
            f"vector(a, b, a ^ b, I(7))[I({self.small()}) % 8 - 4]",
            "I(len(log))",
        )

    def block(self, depth, in_loop):
        count = self.rng.integers(1, 3)
        return [f"  {line}" for _ in range(count) for line in self.statement(depth, in_loop)]

    def statement(self, depth, in_loop):
        kind = self.rng.integers(9 if depth else 5)
        if kind < 3:
            return [f"{self.pick('a', 'b', 'cells[2]')} {self.pick('=', '+=')} {self.value()}"]
        if kind == 3:
            changes = ("s = 0.3", "s += 0.1", "s = s / 3", "real[0] += s", "log.append(0)")
            return [self.pick(*changes)]
        if kind == 4:
            leave = self.pick("break", "continue") if in_loop else "return I(i)"
            return [f"if {self.test()}:", f"  {leave}"]
        if kind == 5:
            arms = [self.block(depth - 1, in_loop) for _ in range(2)]
            return [f"if {self.test()}:", *arms[0], "else:", *arms[1]]
        name = self.pick("i", "j")
        head = self.pick(
            f"{name} in range({self.small()})",
            f"{name} in reversed(range({self.small()}, 3))",
            f"{name} in unroll({self.rng.integers(3)})",
            f"{name} in cells[1:3]",
            "i, j in grid(2, I(a) & 1)",
            "i, j in enumerate((b, I(3)))",
        )
        after = ["else:", *self.block(0, in_loop)] if kind == 8 else []
        return [f"for {head}:", *self.block(depth - 1, True), *after]

    def source(self):
        body = [line for _ in range(3) for line in self.block(2, False)]
        start = ["def body(a, b, cells, real):", "  i, j, s, log = 1, 2, 0.1, []"]
        end = ["  real[0] += s", "  return a * 31 + b * 7 + I(i) * 3 + I(j) + len(log)\n"]
        return "\n".join([*start, *body, *end])


HELPERS = """\
@inline
def bump(cells):
  cells[0] += 1
  return cells[0]
@inline
def total(view):
  found = I(0)
  for k in range(len(view)): found = found * 3 + view[k]
  return found
"""
PLAIN = {"I": np.int32, "unroll": range, "grid": np.ndindex, "vector": lambda *lanes: lanes}
LANGUAGE = {"I": T.int32, "unroll": T.unroll, "grid": T.grid, "vector": T.vector}
# The only grounds for refusing one of these programs.
REFUSALS = ("`log", "in the loop variable of that name")


def kernel_of(bodies):
    @T.prim_func
    def kernel(
        state: T.Buffer((len(bodies), ROWS, CELLS + 2), "int32"),
        real: T.Buffer((len(bodies), ROWS, 1), "float64"),
    ):
        T.device_entry()
        row = T.thread_id([ROWS])
        for number, body in enumerate(bodies):
            mine = state[number, row]
            mine[CELLS] = body(mine[CELLS], mine[CELLS + 1], mine[:CELLS], real[number, row])

    return kernel


def check_kernels(device, seed, count):
    rng, accepted = np.random.default_rng(seed), {}
    for source in (HELPERS + Kernels(rng).source() for _ in range(count)):
        body = T.inline(define(source, inline=T.inline, **LANGUAGE)["body"])
        try:
            kernel_of([body])
        except KernelError as refusal:
            if not any(text in refusal.problem for text in REFUSALS):
                raise
        else:
            accepted[source] = body
    assert len(accepted) >= count // 3
    state = rng.integers(-9, 9, (len(accepted), ROWS, CELLS + 2), np.int32)
    real = np.zeros((len(accepted), ROWS, 1))
    found = run(kernel_of([*accepted.values()]), device, state, real)
    for number, source in enumerate(accepted):
        body = define(source, inline=lambda function: function, **PLAIN)["body"]
        with np.errstate(over="ignore"):
            for mine, sums in zip(state[number], real[number], strict=True):
                mine[CELLS] = body(mine[CELLS], mine[CELLS + 1], mine[:CELLS], sums)
        np.testing.assert_array_equal(found[0][number], state[number], source)
        np.testing.assert_array_equal(found[1][number], real[number], source)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 11))]
)
def test_a_kernel_means_what_python_says_or_is_refused(device, seed):
    check_kernels(device, seed, 20)
