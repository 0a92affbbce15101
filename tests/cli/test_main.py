import subprocess
import sys

from command_line import ferrule_command

import ferrule
from ferrule import cli
from ferrule.cli import terminal


def test_version():
    assert ferrule_command("--version") == (0, f"ferrule {ferrule.__version__}\n", "")


def test_every_command_has_help_with_an_example():
    for name in cli._COMMANDS:
        status, out, _ = ferrule_command(name, "--help")
        assert status == 0
        assert f"Example:\n    ferrule {name}" in out


def test_help_imports_nothing_heavy():
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "ferrule", "--help"],
        capture_output=True,
        text=True,
        check=True,
    ).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in modules
    assert not modules & {"numpy", "onnx", "torch", "PIL", "rich.console", "ferrule.ir"}


def test_names_cannot_act_on_the_terminal(capsys):
    terminal.show_table([["a\x1b[2Jb\nc\u202e", "[red]x"]])
    assert capsys.readouterr().out == "  a\\x1b[2Jb\\nc\\u202e  [red]x\n"
