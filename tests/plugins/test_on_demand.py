import numpy as np
import pytest

import ferrule
from ferrule import lang as T
from ferrule.ir.target import HOPPER
from ferrule.lang.tuning.on_demand import FIRST_PARTIAL_TACTIC
from ferrule.plugins.calling.access import definition_of


@T.inline
def fill(y, mark):
    for i in T.parallel(1):
        y[i] = mark


@ferrule.plugin(namespace="on_demand")
class Divisors:
    def outputs(self, x):
        return ferrule.TensorSpec((1,), "int32")

    def enqueue(self, x, y):
        if x.size == 0 and T.is_aligned(x, 4):
            ferrule.on_demand(fill, y, 0)
            return
        divisors = 0
        for n in range(1, 9):
            divisors += T.int32(x.size % n == 0)
        if divisors > 2:
            ferrule.on_demand(fill, y, mark=1)
        else:
            ferrule.on_demand(fill, y, mark=2)


def test_a_direct_call_compiles_only_what_it_can_reach(monkeypatch):
    plugin, definition, compiled = Divisors(), definition_of(Divisors), []
    compile_variant = definition.compile

    def count_kernels(key, target):
        variant = compile_variant(key, target)
        compiled.extend(source.host.count("fr::launch_loops") for source in variant.sources)
        return variant

    def run(size, **options):
        compiled.clear()
        return plugin(np.zeros(size, "f"), **options).item(), list(compiled)

    monkeypatch.setattr(definition, "compile", count_kernels)
    assert (plugin.tactics(("float32", (1,)), device="cpu"), compiled) == ((0,), [])
    assert [run(size) for size in (6, 8, 7, 6)] == [(1, [1]), (1, []), (2, [1]), (1, [])]
    assert run(0) == (0, [2])  # An address could send it either way.
    with pytest.raises(ferrule.ArgumentError, match="lacks the kernel"):
        run(7, tactic=FIRST_PARTIAL_TACTIC + 2)


def test_other_hosts_get_every_kernel_and_no_more_tactics():
    definition = definition_of(Divisors)
    variant = definition.compile(next(definition.variant_keys(HOPPER)), HOPPER)
    assert (variant.sources[0].kernel_count, variant.configured) == (3, {})
