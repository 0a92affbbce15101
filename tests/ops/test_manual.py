import re
from pathlib import Path

import pytest
from kernels import define

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["operators.md", "primitives.md"])
def test_the_examples_run_as_written(page):
    program = "\n".join(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    )
    assert "assert" in program
    define(program)


def test_the_example_file_is_the_plugin_shown():
    source = (ROOT / "examples" / "keep_above.py").read_text()
    assert source in (ROOT / "docs" / "primitives.md").read_text()
    assert len(source.splitlines()) <= 20
