import re
from pathlib import Path

import numpy as np
import pytest
from kernel_support import define, run

import ferrule

PAGE = (Path(__file__).parents[2] / "docs" / "kernels.md").read_text()
PROGRAM = "\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.S))


def test_the_examples_run_as_written():
    assert define(PROGRAM)["c"].shape == (50, 33)


def test_the_examples_give_the_same_results_on_each_device(device):
    def on_device(kernel):
        def call(*arguments):
            arrays = [x for x in arguments if isinstance(x, np.ndarray)]
            for array, result in zip(arrays, run(kernel, device, *arguments), strict=True):
                array[...] = result

        return call

    program, count = re.subn(r"ferrule\.compile(?!.*arch=)", "on_device", PROGRAM)
    assert count == 4
    define(program, on_device=on_device)


def test_the_error_is_the_one_shown():
    with pytest.raises(ferrule.KernelError) as info:
        define(PROGRAM.replace("total = 0.0", "total = 0"))
    assert str(info.value).partition(": ")[2] in PAGE
