"""Seeded programs of loads, products, reductions, loops and jumps, against NumPy."""

import pytest
from tile.forms import AMPERE, CPU, HOPPER, forms
from tile.programs import Program

# On Hopper, these have a loop that a producer feeds and `wgmma` multiplies.
PIPELINED = [4, 11, 31, 42, 57, 60, 63, 71]


@forms(CPU, AMPERE, HOPPER)
@pytest.mark.parametrize(
    "seed",
    [0, 199, *(pytest.param(x, marks=pytest.mark.slow) for x in (1, 2, 5, 6, 7, 9, *PIPELINED))],
)
def test_a_generated_program(form, seed):
    compare(form, seed)


@forms()
@pytest.mark.parametrize("seed", range(12, 28))
def test_more_programs_on_a_gpu(form, seed):
    compare(form, seed)


def compare(form, seed):
    program = Program(seed)
    print(program.source)
    form.compare(program.kernel, *program.calls())
