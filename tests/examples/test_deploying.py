"""The C host of docs/deploying.md, by that page's own commands."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
from command_line import ferrule_command

from ferrule.ir.target import runnable_cpu_archs
from ferrule.plugins.calling import registry

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_c_host_prints_what_the_page_says(tmp_path, monkeypatch):
    section = (ROOT / "docs" / "deploying.md").read_text().partition("## A C host")[2]
    commands, expected = re.findall(r"```\w+\n(.*?)```", section, re.S)
    export, build, run = map(shlex.split, commands.splitlines())
    for folder in ("examples", "src"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_classes", {})  # Other tests have a KeepAbove too.
    status, _, err = ferrule_command(*export[1:], "--arch", runnable_cpu_archs()[-1])
    assert status == 0, err
    subprocess.run([*build, "-Wall", "-pedantic", "-Werror"], check=True)
    assert subprocess.check_output(run, text=True) == expected
