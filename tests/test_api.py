"""docs/api.md is the promise that released programs keep working.

A failure here that removes or changes a name in that page breaks the promise. Only add to it.
"""

import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest

import ferrule

REFERENCE = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
SECTIONS = dict(re.findall(r"^## `([\w.]+)`\n(.*?)(?=^## |\Z)", REFERENCE, re.M | re.S))
# Members that Ferrule's own packages share. Any other must be listed, or start with an underscore.
INTERNAL = {
    "KernelError": {"callers"},
    "Executable": {"name", "target"},
    "Tensor": {"prefix"},
    "Input": {"dtypes", "inplace", "like", "ndim", "none_if_absent", "shape_length"},
    "ShapeInput": {"shape_length"},
    "Creator": {"fingerprint"},
    "PrimFunc": {"ir_for"},
    "Buffer": {"shape", "dtype", "align"},
    "Value": {"as_reference", "expr", "is_reference", "known", "place", "read", "ty", "type"},
    "Optional": {"annotation"},
    "QuantizedLinear": {"global_divisor", "input_order"},
    "ShardedLinear": {"part"},
}
OF_PYTORCH = {"forward", "extra_repr"}


def listed(section):
    """Each name with its parameters or None, and the same for its members."""
    names, members = {}, None
    for cell in re.findall(r"^\| (.*?) \|", section, re.M):
        for dot, name, parameters in re.findall(r"`(\.?)(\w+)(\(.*?\))?`", cell):
            if dot:
                members[name] = parameters or None
            else:
                names[name] = parameters or None, (members := {})
    return names


def parameters_of(function):
    signature = inspect.signature(function)
    plain = [
        x.replace(annotation=x.empty) for x in signature.parameters.values() if x.name != "self"
    ]
    return re.sub(r"<object object at \w+>", "...", str(inspect.Signature(plain)))


def members_of(cls):
    """Those of the class itself, and those that its methods set."""
    targets = " ".join(re.findall(r"^ +(self\..*?) = ", inspect.getsource(cls), re.M))
    names = {*vars(cls), *re.findall(r"self\.(\w+)(?![\w.\[])", targets)}
    return {name for name in names if not name.startswith("_")}


def module_called(name):
    if name == "ferrule.torch":
        pytest.importorskip("torch")
    return functools.reduce(getattr, name.split(".")[1:], ferrule)


@pytest.mark.parametrize("name", SECTIONS)
def test_the_reference_has_every_public_name_with_its_signature(name):
    module, names = module_called(name), listed(SECTIONS[name])
    assert sorted(names) == sorted(module.__all__)
    for each, (parameters, members) in names.items():
        value = getattr(module, each)
        if inspect.ismodule(value):
            assert f"{name}.{each}" in SECTIONS
        elif parameters or inspect.isfunction(inspect.unwrap(value)):
            assert (each, parameters) == (each, parameters_of(value))
        if inspect.isclass(value):
            assert members_of(value) - INTERNAL.get(each, set()) - OF_PYTORCH == members.keys(), (
                each
            )
        for member, parameters in members.items():
            found = getattr(value, member, None)
            assert parameters == (parameters_of(found) if callable(found) else None), member


def test_the_public_modules_can_be_imported_by_name():
    for name in SECTIONS.keys() - {"ferrule.torch", "ferrule.lang.cuda.wgmma"}:
        assert importlib.import_module(name) is module_called(name)
