"""A plan or an engine: its layers, shapes, tactics and memory."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ferrule.cli import terminal
from ferrule.engine.engine import Engine
from ferrule.engine.plans import plan as plans
from ferrule.errors import PluginError
from ferrule.runtime.host_arrays import format_range, format_shape


def describe(path: Path, device: str) -> dict[str, Any]:
    plan = plans.read_plan(path)
    record: dict[str, Any] = {
        "kind": "plan",
        "format": plans.VERSION,
        "bytes": path.stat().st_size,
        "tuned_on": plan.tuned_on or None,
        "layers": [
            {
                "name": layer.name,
                "plugin": plan.recipes[layer.plugin].name,
                "version": plan.recipes[layer.plugin].version,
                "namespace": plan.recipes[layer.plugin].namespace,
                "tactics": [tactics[step] for tactics in plan.tactics],
            }
            for step, layer in enumerate(plan.graph.layers)
        ],
    }
    try:
        engine = Engine.load(path, device=device, time_tactics=False)
    except PluginError as error:
        return record | {"profiles": [], "problem": str(error)}
    return record | {"profiles": [engine.describe(number) for number in range(len(plan.profiles))]}


def show(record: dict[str, Any]) -> None:
    tuning = (
        f"tuned on {terminal.printable(record['tuned_on'])}" if record["tuned_on"] else "not tuned"
    )
    terminal.show(
        f"Plan, format {record['format']}, {terminal.format_bytes(record['bytes'])}, {tuning}"
    )
    for number, profile in enumerate(record["profiles"]):
        untimed = "" if profile["tactics_timed"] else ", with default tactics"
        terminal.show(f"\nProfile {number} on {profile['device']}{untimed}\n")
        show_profile(profile)
    if "problem" in record:
        terminal.show()
        terminal.show_table(
            (
                (each["name"], plugin_title(each), ", ".join(map(str, each["tactics"])))
                for each in record["layers"]
            ),
            header=("layer", "plugin", "tactic"),
        )
        terminal.show(f"\nShapes and memory need its plugins (--plugins FILE): {record['problem']}")


def plugin_title(record: dict[str, Any]) -> str:
    namespace = record["namespace"] and f"{record['namespace']}::"
    return f"{namespace}{record['plugin']} v{record['version']}"


def _tensor(tensor: dict[str, Any]) -> str:
    return f"{tensor['dtype']} {format_range(tensor['min'], tensor['max'])}"


def _output_remark(output: dict[str, Any]) -> str:
    if "updates" in output:
        return f"the new state of {output['updates']}"
    return "depends on data" if output["depends_on_data"] else ""


def _layer_remark(layer: dict[str, Any]) -> str:
    waits = ["waits for sizes"] * layer["waits_for_sizes"]
    return ", ".join([*waits, *(f"copies {name}" for name in layer["copies"])])


def show_profile(profile: dict[str, Any]) -> None:
    rows = [
        (
            "input",
            each["name"],
            _tensor(each),
            f"opt {format_shape(each['opt'])}" * (each["min"] != each["max"]),
        )
        for each in profile["inputs"]
    ]
    rows += [
        ("output", each["name"], _tensor(each), _output_remark(each)) for each in profile["outputs"]
    ]
    terminal.show_table(rows)
    terminal.show()
    terminal.show_table(
        (
            (
                layer["name"],
                plugin_title(layer),
                layer["tactic"],
                terminal.format_bytes(layer["workspace_bytes"]),
                ", ".join(map(_tensor, layer["outputs"])),
                _layer_remark(layer),
            )
            for layer in profile["layers"]
        ),
        header=("layer", "plugin", "tactic", "workspace", "outputs", ""),
    )
    weights, context = (
        terminal.format_bytes(profile["memory"][f"{key}_bytes"]) for key in ("weight", "context")
    )
    terminal.show(f"\nMemory: {weights} of weights, and {context} for each context.")
