"""The manual's examples run, and what it names exists."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import typer
from command_line import ferrule_command
from kernel_support import define

from ferrule import cli
from ferrule.ir.target import runnable_cpu_archs
from ferrule.plugins.calling import registry
from ferrule.registry import creators

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/*/README.md")]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language=r"\w+"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


@pytest.fixture
def new_project(tmp_path, monkeypatch):
    """An empty folder, and no plugins but the built-in ones."""
    creators()
    built_in = {key: c for key, c in registry._classes.items() if c.namespace == "ferrule"}
    monkeypatch.setattr(registry, "_classes", built_in)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


# Those of kernels.md, hopper.md and tensorrt-migration.md run on each device, in other files.
@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/triton.md"]
    + [
        f"docs/{x}.md"
        for x in ("plugins", "primitives", "operators", "engine", "pytorch", "checker", "tuning")
    ],
)
@pytest.mark.usefixtures("new_project")
def test_the_examples_run_as_written(page):
    program = "\n".join(blocks(ROOT / page, "python"))
    assert "assert " in program
    define(program)


@pytest.mark.usefixtures("new_project")
@pytest.mark.slow
def test_the_tutorial_leads_from_an_empty_folder_to_each_host(request):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("torch")
    request.addfinalizer(lambda: sys.modules.pop("norm", None))
    page, scripts, printed = ROOT / "docs" / "tutorial.md", [], ""
    for block in blocks(page)[1:]:  # The first one installs.
        if block.startswith("# "):
            with open(block.split()[1], "a") as file:
                file.write(block)
            continue
        for program, *arguments in map(shlex.split, block.splitlines()):
            if program == "python":
                scripts.append(runpy.run_path(arguments[0]))
            elif program == "ferrule":
                # One architecture of each kind is enough here, and much quicker.
                if arguments[0] == "export":
                    arguments += ["--arch", "sm_90a"]
                    arguments += ["--arch", runnable_cpu_archs()[0]] * ("onnxruntime" in arguments)
                status, out, err = ferrule_command(*arguments)
                assert status == 0, out + err
                printed += out
    assert len(scripts) == 3
    assert blocks(page, "text")[0].splitlines()[-1] in printed.splitlines()


def test_the_examples_import_only_what_is_public():
    public = re.findall(r"^## `(.*)`", (ROOT / "docs" / "api.md").read_text(), re.M)
    for file in (*PAGES, *ROOT.glob("examples/**/*.py")):
        for module in re.findall(r"^ *(?:from|import) (ferrule[\w.]*)", file.read_text(), re.M):
            assert module in public, file


def test_the_shortest_plugin_is_the_one_shown():
    source = (ROOT / "examples" / "keep_above.py").read_text()
    assert source in (ROOT / "docs" / "primitives.md").read_text()
    assert len(source.splitlines()) <= 20


def test_the_intrinsics_shown_are_the_real_ones():
    sources = "".join(path.read_text() for path in ROOT.glob("src/ferrule/ir/intrinsics/**/*.py"))
    assert [block in sources for block in blocks(ROOT / "docs" / "extending.md")] == [True, True]


def test_the_commands_shown_are_understood():
    commands = typer.main.get_command(cli._application()).commands
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    lines += [sys.modules[f"ferrule.cli.commands.{name}"].EXAMPLE for name in commands]
    shown = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("ferrule ")]
    assert {name for name, *_ in shown} == commands.keys()
    for name, *arguments in shown:
        commands[name].make_context(name, arguments)  # Raises for a wrong or a missing option.


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"\]\(.*?\)", "]", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@every_page
def test_links_and_paths_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for path in re.findall(r"`(?:python )?((?:[\w.]+/)+\w+\.(?:py|cpp|h))\b", prose):
        assert any((root / path).exists() for root in (ROOT, ROOT / "src/ferrule")), path
    for file, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose)
    ):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
