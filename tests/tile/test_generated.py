"""Seeded programs of loads, products, reductions, loops and jumps, against NumPy."""

import pytest
from tile.forms import AMPERE, CPU, HOPPER, forms
from tile.programs import Program


@forms(CPU, AMPERE, HOPPER)
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 14))]
)
def test_a_generated_program(form, seed):
    program = Program(seed)
    print(program.source)
    form.compare(program.kernel, *program.calls())


@forms()
@pytest.mark.parametrize("seed", range(14, 50))
def test_more_programs_on_a_gpu(form, seed):
    program = Program(seed)
    print(program.source)
    form.compare(program.kernel, *program.calls())
