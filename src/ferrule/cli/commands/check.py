"""`ferrule check`."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ferrule.cli import options, terminal

if TYPE_CHECKING:
    from ferrule.conformance import Result

EXAMPLE = "ferrule check plugins.py --shape x=1x784:8x784:64x784"
_MARKS = {"passed": "ok", "unchecked": "?", "failed": "FAIL"}


def command(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A plugin file or an exported library.")
    ],
    names: Annotated[
        list[str] | None,
        typer.Option("--plugin", metavar="NAME", help="Check only this plugin. Repeatable."),
    ] = None,
    sources: Annotated[
        list[Path] | None,
        typer.Option(
            "--plugins", metavar="FILE", help="A library's source, for its examples and references."
        ),
    ] = None,
    fields: options.Fields = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input", "-i", metavar="NAME=FILE", help="An .npy file to start from. Repeatable."
        ),
    ] = None,
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape", metavar="NAME=MIN:OPT:MAX", help="Also try these for an input. Repeatable."
        ),
    ] = None,
    device: options.Device = "auto",
    arch: Annotated[
        str | None,
        typer.Option("--arch", metavar="ARCH", help="The GPU to emulate, such as sm_80."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.1, max=1e6, help="When a step has hung.")
    ] = 300.0,
    seconds: Annotated[
        float,
        typer.Option(metavar="S", min=0, max=1e6, help="About how long to run cases in a place."),
    ] = 40.0,
    as_json: options.Json = False,
) -> None:
    """Prove plugins correct, on a GPU or without one."""
    from ferrule import conformance
    from ferrule.cli.runs import models
    from ferrule.ir.target import Target

    request = conformance.Request(
        path=str(file),
        names=names or (),
        sources=[str(path) for path in sources or ()],
        fields=dict(map(options.parse_field, fields or ())),
        inputs=dict(map(models.read_named_array, inputs or ())),
        shapes=models.parse_input_shapes(shapes),
        device=device,
        arch=arch and Target("cuda", arch).arch,
        timeout=timeout,
        seconds=seconds,
    )
    with terminal.progress("Checking") as update:
        results = conformance.check(request, progress=lambda n, step: update(n, n + 1, step))
    failed = {result.plugin for result in results if result.has_failed}
    everything = {result.plugin for result in results}
    skipped = everything - failed - {result.plugin for result in results if result.cases}
    if as_json:
        listed = [result.as_json() for result in results]
        terminal.show_json({"passed": not failed and not skipped, "results": listed})
    else:
        for plugin, group in itertools.groupby(results, lambda result: result.plugin):
            _show_plugin(plugin, list(group))
        passed = everything - failed - skipped
        compiled = {result.plugin for result in results if result.is_only_compiled}
        counts = {
            "passed": passed - compiled,
            "passed on the CPU, with GPU code that compiled and did not run": passed & compiled,
            "failed": failed,
            "compiled and did not run": skipped & compiled,
            "not run": skipped - compiled,
        }
        terminal.show(", ".join(f"{len(who)} {how}" for how, who in counts.items() if who))
    if failed or skipped:
        raise typer.Exit(1)


def _show_plugin(plugin: str, results: Sequence[Result]) -> None:
    from ferrule.conformance import CHECKS

    checks = [name for name in CHECKS if any(name in result.verdicts for result in results)]
    terminal.show(terminal.printable(plugin))
    terminal.show_table(
        (
            (
                *(result.place, result.tactic, result.cases),
                *(
                    _MARKS[result.verdicts[x].status] if x in result.verdicts else "-"
                    for x in checks
                ),
            )
            for result in results
        ),
        header=("where", "tactic", "cases", *checks),
    )
    # The same remark for several rows is made once.
    remarks: dict[tuple[str, str], list[str]] = {}
    for result in results:
        where = f"{result.place}, tactic {result.tactic}"
        for check, verdict in result.verdicts.items():
            if verdict.status != "passed":
                title = "FAILED" if verdict.status == "failed" else "Not checked"
                remarks.setdefault((f"{title}: {check}", verdict.detail), []).append(where)
        for note in result.notes:
            remarks.setdefault(("Note", note), []).append(where)
        if result.not_varied:
            remarks.setdefault(("Not varied", "\n".join(result.not_varied)), []).append(where)
    for (title, detail), places in sorted(remarks.items(), key=lambda item: item[0][0]):
        rows = "" if len(places) == len(results) else f" ({'; '.join(places)})"
        terminal.show(f"\n  {title}{rows}\n{textwrap.indent(detail, '    ')}")
    terminal.show()
