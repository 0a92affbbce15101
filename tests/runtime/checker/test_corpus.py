import re

import numpy as np
import pytest
from faulty_kernels import CASES, arguments
from kernel_support import run

import ferrule

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@each_case
def test_the_fault_is_found(case):
    checked = ferrule.compile(case.template.specialize(FAULTY=True), check=True)
    with pytest.raises(ferrule.ExecutionError) as raised:
        checked(*arguments())
    report = str(raised.value)
    assert f": {case.kind}: " in report.partition("\n")[0]
    assert case.words in report
    assert set(map(int, re.findall(r"^\S+\.py:(\d+): ", report, re.M))) == set(case.lines)


@each_case
def test_the_corrected_twin_passes(case):
    x, y = arguments()
    ferrule.compile(case.template.specialize(FAULTY=False), check=True)(x, y)
    np.testing.assert_array_equal(y[: case.expected.size], case.expected)


@pytest.mark.gpu
@each_case
def test_the_corrected_twin_is_right_on_a_gpu(case):
    _, y = run(case.template.specialize(FAULTY=False), "cuda", *arguments())
    np.testing.assert_array_equal(y[: case.expected.size], case.expected)
