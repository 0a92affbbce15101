"""`ferrule build`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ferrule.cli import options, terminal
from ferrule.files import refuse_overwriting

EXAMPLE = "ferrule build digits.onnx --plugins plugins.py --shape batch=1:8:64 -o digits.plan"


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx file.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The plan to write.")
    ],
    shapes: options.Shapes = None,
    plugins: options.Plugins = None,
    device: options.Device = "auto",
    timing_cache: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Keep timings here, and not in the compile cache."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Time a model's tactics, and save the engine as a plan."""
    from ferrule.cli import environment
    from ferrule.cli.runs import models
    from ferrule.cli.views import engines
    from ferrule.engine.networks.network import Network
    from ferrule.errors import ArgumentError

    if models.is_plan(model):
        raise ArgumentError(f"{model} is a plan already; expected an ONNX model")
    targets = [output, *filter(None, [timing_cache])]
    models.load_plugins(plugins)
    refuse_overwriting(targets, [*models.files_of(model), *models.files_of_plugins(plugins)])
    network = Network.from_onnx(model)
    profile = models.parse_shapes(shapes, network.inputs)
    engine = models.build_timed(network, profile, device, timing_cache=timing_cache)
    engine.save(output)
    size = output.stat().st_size
    if as_json:
        return terminal.show_json({"plan": str(output), "bytes": size, **engine.describe()})
    engines.show_profile(engine.describe())
    terminal.show(
        f"\nWrote {output} ({terminal.format_bytes(size)}), tuned on "
        f"{environment.device_title(engine.device)}."
    )
