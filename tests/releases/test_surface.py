"""A program written against the first release keeps working: what it could use only grows."""

import functools
import inspect
import json
import math

import pytest
from releases.support import STORED, command_line, interface_of
from test_api import members_of, parameters_of

import ferrule

Parameter = inspect.Parameter


def parsed(parameters):
    return inspect.signature(eval(f"lambda {parameters[1:-1]}: None", {"inf": math.inf})).parameters


def breaks(old, new):
    """The parameters through which a call of the old signature could fail or change."""
    old, new = parsed(old), parsed(new)
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    found = [
        name
        for name, each in new.items()
        if name not in old and each.default is each.empty and each.kind not in variadic
    ]
    for position, (name, was) in enumerate(old.items()):
        now = new.get(name)
        if (
            now is None
            or now.kind != was.kind
            or (was.default is not was.empty and repr(now.default) != repr(was.default))
            or (was.kind < Parameter.KEYWORD_ONLY and list(new).index(name) != position)
        ):
            found.append(name)
    return found


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        ("(a, b=1, d=0, *, e=0, c=2)", []),
        ("(a, d=0, b=1, *, c=2)", ["b"]),
        ("(a, *, b=1, c=2)", ["b"]),
        ("(a, b=1.0, *, c)", ["b", "c"]),
        ("(a, b=1, *, d)", ["d", "c"]),
    ],
)
def test_only_added_optional_parameters_count_as_harmless(new, broken):
    assert breaks("(a, b=1, *, c=2)", new) == broken


@pytest.mark.parametrize("in_torch", [False, True], ids=["core", "torch"])
def test_every_name_keeps_its_signature(in_torch):
    if in_torch:
        pytest.importorskip("torch")
    problems = {}
    for line in (STORED / "api.txt").read_text().splitlines():
        if line.startswith("ferrule.torch.") != in_torch:
            continue
        path, bracket, parameters = line.partition("(")
        _, *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, ferrule)
        if bracket:
            if broken := breaks(bracket + parameters, parameters_of(getattr(owner, name))):
                problems[line] = broken
        elif not hasattr(owner, name):
            classes = [x for x in getattr(owner, "__mro__", ()) if "ferrule" in x.__module__]
            if not any(name in members_of(x) for x in classes):
                problems[line] = "is gone"
    assert problems == {}


def test_every_command_keeps_its_arguments_and_options():
    today = command_line()
    for command, old in json.loads((STORED / "commands.json").read_text()).items():
        new = today[command]
        for name, was in old.items():
            now, where = new[name], f"ferrule {command} {name}"
            assert now["takes_value"] == was["takes_value"], where
            assert now["repeats"] >= was["repeats"], where
            assert was["required"] or now["default"] == was["default"], where
        required = {name for name, now in new.items() if now["required"]}
        assert required <= {name for name, was in old.items() if was["required"]}, command


def test_version_1_of_every_built_in_keeps_its_fields_inputs_and_outputs():
    for name, old in json.loads((STORED / "built-ins.json").read_text()).items():
        new = interface_of(ferrule.registry.find(name, "1", "ferrule"))
        assert new["outputs"] == old["outputs"], name
        for key, was in old["fields"].items():
            now, where = new["fields"].pop(key), f"{name}.{key}"
            assert (now["dtype"], now["kind"]) == (was["dtype"], was["kind"]), where
            if not was["required"]:
                assert (now["required"], now["default"]) == (False, was["default"]), where
            if now["choices"]:
                assert was["choices"], where
                assert set(was["choices"]) <= set(now["choices"]), where
        assert not any(added["required"] for added in new["fields"].values()), name
        for was in old["inputs"]:
            now = new["inputs"].pop(0)
            assert now["name"] == was["name"], name
            assert now["optional"] >= was["optional"], name
            assert set(was["dtypes"]) <= set(now["dtypes"]), name
        assert all(added["optional"] for added in new["inputs"]), name
