import re
from pathlib import Path

import pytest
from kernels import define

from ferrule import registry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/*/README.md")]


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/runtime.md", "docs/plugins.md", "docs/pytorch.md", "docs/checker.md"],
)
def test_the_examples_run_as_written(page, monkeypatch):
    registry.creators()
    built_in = {key: c for key, c in registry._classes.items() if c.namespace == "ferrule"}
    monkeypatch.setattr(registry, "_classes", built_in)
    program = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S))
    assert "assert " in program
    define(program)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
