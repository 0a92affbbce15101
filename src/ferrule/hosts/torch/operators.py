"""Registers plugins with `torch.library`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ferrule import forks, registry
from ferrule.errors import ArgumentError, OutOfMemoryError, PluginError
from ferrule.hosts.torch.fake import fake_outputs
from ferrule.hosts.torch.instances import Instances
from ferrule.hosts.torch.schema import DTYPES, Schema, identifier
from ferrule.hosts.torch.threads import host_address
from ferrule.plugins.calling.access import host_call
from ferrule.plugins.calling.library import Creator
from ferrule.plugins.calling.plugin import Plugin
from ferrule.runtime import torch_internals
from ferrule.runtime.torch_calls import no_gradient, refuse_tangents

Key = tuple[str, str, str]  # A plugin's name, version and namespace.
_DEFAULT_NAMESPACE = "ferrule_plugins"
# With any other rule for strides, Inductor passes the arguments by name to functions of its own,
# where a field called `kernel` or `cls` clashes.
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.needs_contiguous_strides
_lock = forks.Lock()
registered: dict[Key, Operator] = {}


def operator(plugin: Creator | str, version: str = "1", namespace: str | None = None) -> Any:
    """The `torch.library` operator of a plugin class, or of the registered plugin with this name.

    It takes the plugin's inputs and fields, with constant arrays as tensors, and then `tactic`.
    """
    if isinstance(plugin, Creator):
        return operator_for((plugin.name, plugin.version, plugin.namespace)).overload
    if not isinstance(plugin, str):
        raise ArgumentError(
            f"expected a plugin's class or name, but got {plugin!r:.80}. A plugin whose fields are "
            "set goes in a PluginModule"
        )
    return operator(registry.find(plugin, version, namespace))


def operator_for(key: Key) -> Operator:
    schema = Schema(registry.find(*key))
    with _lock:
        known = registered.get(key)
        if known and known.schema.text != schema.text:  # The class has been edited and run again.
            torch_internals.withdraw(registered.pop(key).library)
        if key not in registered:
            registered[key] = Operator(key, schema)
        return registered[key]


def torch_name(key: Key) -> tuple[str, str]:
    """Where the operator is in `torch.ops`."""
    name, version, namespace = key
    versioned = name if version == "1" else f"{name}_v{version}"
    return identifier(namespace or _DEFAULT_NAMESPACE), identifier(versioned)


def _empty(example: Any, shape: tuple[int, ...], type_code: int) -> Any:
    if example is None:
        return torch.empty(shape, dtype=DTYPES[type_code], device="cpu")
    return example.new_empty(shape, dtype=DTYPES[type_code])


class Operator:
    def __init__(self, key: Key, schema: Schema) -> None:
        self.key, self.schema = key, schema
        self._instances = Instances(registry.find(*key), schema)
        namespace, name = torch_name(key)
        qualified = f"{namespace}::{name}"
        try:
            self.library = torch.library.Library(namespace, "FRAGMENT")
            self.library.define(name + schema.text, tags=_TAGS)
        except (RuntimeError, ValueError) as error:
            raise PluginError(
                f"{self._instances.creator} cannot become the PyTorch operator {qualified}. Give "
                f"it another name or namespace. PyTorch says: {error}"
            ) from error
        self.library.impl(name, self.run, "CompositeExplicitAutograd")
        torch.library.register_fake(qualified, self._run_fake, lib=self.library)
        self.overload = getattr(getattr(torch.ops, namespace), name).default
        self._backward_mode = torch_internals.autograd_kernel(
            self.overload, self._refuse_gradient, _note_inputs
        )
        self.library.impl(name, self._differentiate, "Autograd", with_keyset=True)

    def _current_instances(self) -> Instances:
        """Follows the registry, so that a library serves from the moment that it is loaded."""
        creator = registry.find(*self.key)
        if creator is not self._instances.creator:
            if Schema(creator).text != self.schema.text:
                raise PluginError(
                    f"{creator} now has other inputs, fields or outputs than its operator. Call "
                    "ferrule.torch.operator for it again"
                )
            self._instances = Instances(creator, Schema(creator))
        return self._instances

    def call_of(self, arguments: Sequence[Any]) -> tuple[Plugin, list[Any], int]:
        """The plugin, its inputs, and how many of those are constant inputs."""
        plugin, constants = self._current_instances().find(arguments)
        inputs = []
        for position in self.schema.inputs:
            value = arguments[position]
            if isinstance(value, list):
                value = np.array(value, np.int64)
            elif value is not None:
                value = value.contiguous()
            inputs.append(value)
        for position in constants:
            inputs.append(arguments[position])
        return plugin, inputs, len(constants)

    def run(self, *given: Any, **named: Any) -> Any:
        arguments = self.schema.complete(given, named)
        plugin, inputs, constant_count = self.call_of(arguments)
        # A changed array has a new plugin, so its version is always 0.
        tactic, versions = arguments[-1] or 0, (0,) * constant_count
        try:
            return host_call(plugin)(
                tactic, versions, host_address(torch.get_num_threads()), _empty, *inputs
            )
        except OutOfMemoryError:
            if not torch.cuda.is_initialized():
                raise
        # Prepared data comes from the driver, which cannot see what PyTorch's allocator has spare.
        torch.cuda.empty_cache()
        return host_call(plugin)(tactic, versions, 0, _empty, *inputs)

    def _run_fake(self, *given: Any) -> Any:
        if self.schema.arrays:
            torch_internals.keep_inductor_from_reusing(self.overload, self._arrays_of)
        creator = self._current_instances().creator
        return fake_outputs(creator, self.schema, self.schema.complete(given))

    def _arrays_of(self, node: Any) -> Iterable[Any]:
        arguments = self.schema.complete(node.args, node.kwargs)
        return self.schema.given(self.schema.arrays, arguments).values()

    def _differentiate(self, keys: Any, *given: Any) -> Any:
        """PyTorch's own kernel would drop a tangent, and fail obscurely under `torch.func.grad`."""
        refuse_tangents(self.key[0], given)
        if (
            torch_internals.is_transforming()
            and torch.is_grad_enabled()
            and any(isinstance(each, torch.Tensor) and each.requires_grad for each in given)
        ):
            raise no_gradient(self.key[0])
        return self._backward_mode(keys, *given)

    def _refuse_gradient(self, context: Any, *gradients: Any) -> tuple[Any, ...]:
        """Fails when it runs, not when it is traced: `torch.compile` traces it for any model."""
        flowing = [each for each in gradients if each is not None]
        return tuple(
            torch.ops.ferrule.no_gradient(flowing, *described, self.key[0]) if is_needed else None
            for described, is_needed in zip(context.inputs, context.needs_input_grad, strict=False)
        )


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.inputs = [
        (each.shape, each.dtype, each.device) if isinstance(each, torch.Tensor) else None
        for each in inputs
    ]


def _no_gradient(*arguments: Any) -> Any:
    raise no_gradient(arguments[-1])


_library = torch.library.Library("ferrule", "FRAGMENT")
_library.define(
    "no_gradient(Tensor[] gradients, SymInt[] shape, ScalarType dtype, Device device, str plugin)"
    " -> Tensor"
)
_library.impl("no_gradient", _no_gradient, "CompositeExplicitAutograd")
torch.library.register_fake(
    "ferrule::no_gradient",
    lambda _, shape, dtype, device, plugin: torch.empty(shape, dtype=dtype, device=device),
    lib=_library,
)
