"""`ferrule quantize`."""

from __future__ import annotations

import dataclasses
import re
import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ferrule.cli import options, terminal
from ferrule.errors import ArgumentError

if TYPE_CHECKING:
    import onnx

    from ferrule.quantization.formats import Block, Scheme
    from ferrule.rewriting.quantization import Converted, Report
    from ferrule.rewriting.stepping import Batch

EXAMPLE = "ferrule quantize model.onnx -o model-int4.onnx --bits 4 --exclude '*lm_head*'"
_INT4_GROUP_SIZE = 128


def command(
    context: typer.Context,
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
    format: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="int8, int4, fp8, mxfp4 or nvfp4, instead of --bits."),
    ] = None,
    block: Annotated[
        str | None,
        typer.Option(
            metavar="NxK|tensor",
            help="FP8 weights that share a scale, such as 128x128. By default a row.",
        ),
    ] = None,
    calibration: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Round by GPTQ, for these samples: an .npz or .safetensors file with an array "
            "for each input, whose first axis counts them. Repeatable.",
        ),
    ] = None,
    clip: Annotated[
        bool, typer.Option("--clip", help="Search for each scale, instead of covering the range.")
    ] = False,
    activations: Annotated[
        str | None,
        typer.Option(metavar="fp8|int8", help="Round the activations too, for speed on GPUs."),
    ] = None,
    activation_scale: Annotated[
        str | None,
        typer.Option(
            metavar="token|group|NUMBER",
            help="Their scale. By default the model's own, or else what suits the weights.",
        ),
    ] = None,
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
    from ferrule.files import refuse_overwriting
    from ferrule.rewriting.quantization import Settings, quantize_model

    refuse_overwriting([output, Path(f"{output}.data")], calibration or ())
    if activations == "fp8" and bits == 8:
        format = format or "fp8"
    if int8_activations and activations:
        raise ArgumentError("give --activations, for GPUs, or --int8-activations, for CPUs")
    source = context.get_parameter_source("bits")
    given_bits = bits if source and source.name == "COMMANDLINE" else None
    scheme = _scheme(given_bits, group_size, asymmetric, format, block)
    if int8_activations and scheme.format.float_type is not None:
        raise ArgumentError(f"--int8-activations is for integer weights, not {format}")
    settings = Settings(
        scheme,
        clip,
        partial(_batches, calibration, model) if calibration else None,
        activations,
        _number_or_word(activation_scale),
        int8_activations,
        exclude or (),
        external_data,
        domain,
    )
    with terminal.progress("Quantizing") as progress:
        report = quantize_model(model, output, settings, progress)
    missed = [each for each in report.converted if each.error and each.output_error is None]
    if calibration and missed:
        terminal.note(
            f"note: {len(missed)} of the layers, such as {missed[0].name!r}, are not calibrated: "
            "they are inside an If or a Loop, or no sample reached them"
        )
    if activations and (exact := [each for each in report.converted if not each.activations]):
        terminal.note(
            f"note: {len(exact)} of the layers, such as {exact[0].name!r}, have weights that "
            f"cannot meet {activations} activations, and take their input as it is"
        )
    if as_json:
        return terminal.show_json(
            dataclasses.asdict(report) | {"files": list(map(str, report.files))}
        )
    _show(report, "tensorrt --self-register" if domain else "onnxruntime", bool(calibration))


def _scheme(
    bits: int | None,
    group_size: int | None,
    asymmetric: bool,
    format: str | None,
    block: str | None,
) -> Scheme:
    from ferrule.quantization.formats import scheme_of

    chosen = scheme_of(8 if bits is None else bits, format=format).format
    if bits not in (None, chosen.bits):
        raise ArgumentError(f"{format} has {chosen.bits} bits, not {bits}")
    if chosen.float_type is not None and group_size is not None:
        raise ArgumentError(f"--group-size is for integers. For {format}, use --block, as in 1x128")
    if group_size is None and chosen.name == "int4":
        group_size = _INT4_GROUP_SIZE
    return scheme_of(chosen.bits, group_size or None, not asymmetric, format, _block(block))


def _block(given: str | None) -> Block:
    if given is None:
        return None
    if given == "tensor":
        return "tensor"
    if not (extents := re.fullmatch(r"(\d{1,10}) *[xX,] *(\d{1,10})", given)):
        raise ArgumentError(f"--block is rows x columns, as in 128x128, or 'tensor'; not {given!r}")
    return int(extents[1]), int(extents[2])


def _number_or_word(given: str | None) -> str | float | None:
    try:
        return None if given is None else float(given)
    except ValueError:
        return given


def _batches(paths: Sequence[Path], model: Path, graph: onnx.GraphProto) -> list[Batch]:
    from ferrule.cli.inputs.samples import read_batches
    from ferrule.cli.runs.handover import model_inputs

    inputs = list(model_inputs(graph, model))
    return [batch for path in paths for batch in read_batches(path, inputs, terminal.note)]


def _format(layer: Converted) -> str:
    if layer.block is None:
        return layer.format
    if layer.block == "tensor":
        return f"{layer.format} / tensor"
    rows, columns = layer.block
    return f"{layer.format} / {columns if rows == 1 else f'{rows}x{columns}'}"


def _output_error(layer: Converted) -> str:
    if layer.output_error is None:
        return "not calibrated" if layer.error else "none"
    return f"{layer.output_error:.2%}"


def _show(report: Report, host: str, is_calibrated: bool) -> None:
    size = terminal.format_bytes
    terminal.show_table(
        (
            (
                each.name,
                each.operator,
                "{} x {}".format(*each.shape),
                _format(each),
                size(each.bytes_before),
                size(each.bytes_after),
                f"{each.error:.2%}" if each.error else "none",
                *[_output_error(each)] * is_calibrated,
            )
            for each in report.converted
        ),
        header=(
            "layer",
            "was",
            "N x K",
            "format",
            "before",
            "after",
            "error",
            *["of outputs"] * is_calibrated,
        ),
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
