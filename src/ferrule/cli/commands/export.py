"""`ferrule export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from ferrule import hosts
from ferrule.cli import options, terminal
from ferrule.errors import ArgumentError, did_you_mean
from ferrule.files import refuse_overwriting

EXAMPLE = "ferrule export plugins.py --host tensorrt -o libplugins.so"
_HOSTS = hosts.__all__
_CHOICES = f"{', '.join(_HOSTS[:-1])} or {_HOSTS[-1]}"


def _option(name: str, metavar: str, help: str, *short: str) -> Any:
    return typer.Option(name, *short, metavar=metavar, help=help, show_default=False)


def command(
    host: Annotated[str, _option("--host", "HOST", f"{_CHOICES}.")],
    output: Annotated[Path, _option("--output", "FILE.so", "The library to write.", "-o")],
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="PLUGINS.py", help="Plugin files. By default the built-ins."),
    ] = None,
    names: Annotated[
        list[str] | None,
        _option("--plugin", "NAME", "Only this plugin, which may be a built-in. Repeatable."),
    ] = None,
    model: Annotated[
        Path | None,
        _option("--model", "MODEL.onnx", "Only the plugins and variants that a model uses."),
    ] = None,
    devices: Annotated[
        list[str] | None, _option("--device", "DEVICE", "cuda or cpu. Repeatable.")
    ] = None,
    archs: Annotated[
        list[str] | None,
        _option(
            "--arch",
            "ARCH",
            "sm_90a, compute_90 for PTX, x86-64-v3 and so on. Repeatable. By default Turing and "
            "later, and every CPU level.",
        ),
    ] = None,
    machine: Annotated[
        str | None,
        _option(
            "--machine", "MACHINE", "x86_64 or aarch64. By default this one, or aarch64 for sm_87."
        ),
    ] = None,
    cuda: Annotated[
        int | None,
        _option(
            "--cuda",
            "12|13",
            "The oldest CUDA that the driver may have. By default that of the installed NVRTC, or "
            "12 for sm_87.",
        ),
    ] = None,
    self_register: Annotated[
        bool, typer.Option("--self-register", help="Register with TensorRT on a plain dlopen.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Write a library of plugins that runs without Python."""
    from ferrule.cli import selection
    from ferrule.cli.runs import models
    from ferrule.cli.views import creators

    if host not in _HOSTS:
        raise ArgumentError(
            f"--host is {_CHOICES}, not {host!r}. {did_you_mean(host, _HOSTS)}".strip()
        )
    if self_register and host != "tensorrt":
        raise ArgumentError("--self-register is for --host tensorrt alone")
    refuse_overwriting([output], models.files_of(model) if model else ())
    plugins = selection.plugins_to_export(files or (), names or (), model)
    refuse_overwriting([output], models.files_of_plugins(files))
    chosen: dict[str, Any] = {"archs": _items(archs), "machine": machine, "cuda": cuda}
    if devices:
        chosen["devices"] = _items(devices)
    if self_register:
        chosen["self_register"] = True
    with terminal.progress("Compiling") as progress:
        written = getattr(hosts, host).export(plugins, output, progress=progress, **chosen)
    for note in written.notes:
        terminal.note(f"note: {note}")
    if as_json:
        return terminal.show_json(
            {"path": str(output), **written.build_info, "notes": written.notes}
        )
    terminal.show(
        f"Wrote {terminal.printable(output)} ({terminal.format_bytes(output.stat().st_size)})"
    )
    creators.show_build(written.build_info)
    terminal.show()
    terminal.show_table(
        (each.values() for each in written.build_info["plugins"]),
        header=("plugin", "version", "namespace", "variants"),
    )


def _items(arguments: list[str] | None) -> list[str]:
    return [item.strip() for argument in arguments or () for item in argument.split(",")]
