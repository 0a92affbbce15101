"""`ferrule quantize`."""

from __future__ import annotations

import dataclasses
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ferrule.cli import options, terminal

if TYPE_CHECKING:
    from ferrule.rewriting.quantization import Report

EXAMPLE = "ferrule quantize model.onnx -o model-int4.onnx --bits 4 --exclude '*lm_head*'"
_INT4_GROUP_SIZE = 128


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx file.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The model to write.")
    ],
    bits: Annotated[int, typer.Option(metavar="8|4", help="The size of a weight.")] = 8,
    group_size: Annotated[
        int | None,
        typer.Option(
            metavar="G",
            help="Weights that share a scale; 0 for a whole row. By default a row with 8 bits, "
            f"and {_INT4_GROUP_SIZE} with 4.",
        ),
    ] = None,
    asymmetric: Annotated[
        bool, typer.Option("--asymmetric", help="Give each group a zero point.")
    ] = False,
    int8_activations: Annotated[
        bool,
        typer.Option("--int8-activations", help="Let CPUs round the activations too, for speed."),
    ] = False,
    exclude: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Keep the layers whose node or weight has such a name. Repeatable.",
        ),
    ] = None,
    external_data: Annotated[
        bool, typer.Option("--external-data", help="Write the tensors to FILE.data, as over 2 GB.")
    ] = False,
    domain: options.Domain = None,
    as_json: options.Json = False,
) -> None:
    """Replace a model's matmuls by the quantized plugin."""
    from ferrule.rewriting.quantization import Settings, quantize_model

    if group_size is None and bits == 4:
        group_size = _INT4_GROUP_SIZE
    settings = Settings(
        bits,
        group_size or None,
        not asymmetric,
        int8_activations,
        exclude or (),
        external_data,
        domain,
    )
    with terminal.progress("Quantizing") as progress:
        report = quantize_model(model, output, settings, progress)
    if as_json:
        return terminal.show_json(
            dataclasses.asdict(report) | {"files": list(map(str, report.files))}
        )
    _show(report, "tensorrt --self-register" if domain else "onnxruntime")


def _show(report: Report, host: str) -> None:
    size = terminal.format_bytes
    terminal.show_table(
        (
            (
                each.name,
                each.operator,
                "{} x {}".format(*each.shape),
                f"int{each.bits}" + (f" / {each.group_size}" if each.group_size else ""),
                size(each.bytes_before),
                size(each.bytes_after),
                f"{each.error:.2%}" if each.error else "none",
            )
            for each in report.converted
        ),
        header=("layer", "was", "N x K", "format", "before", "after", "error"),
    )
    if report.kept:
        terminal.show("\nKept as they are:")
        terminal.show_table(map(dataclasses.astuple, report.kept))
    names = [terminal.printable(path) for path in report.files]
    terminal.show(
        f"\nWrote {' and '.join(names)}: {size(report.bytes_after)}, from "
        f"{size(report.bytes_before)}. For the library that runs it:\n"
        f"  ferrule export --host {host} --model {shlex.quote(names[0])} -o libferrule.so"
    )
