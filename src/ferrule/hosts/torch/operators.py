"""Registers plugins with `torch.library`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ferrule import forks, registry
from ferrule.errors import ArgumentError, OutOfMemoryError, PluginError
from ferrule.hosts.torch.dispatch.autocast import Rule, autocast, check_rule
from ferrule.hosts.torch.dispatch.dtypes import DTYPES
from ferrule.hosts.torch.dispatch.fake import fake_outputs, plugin_without_arrays
from ferrule.hosts.torch.dispatch.functional import define_functional
from ferrule.hosts.torch.dispatch.gradients import Backward, Gradients
from ferrule.hosts.torch.dispatch.inductor import lower_with_arrays
from ferrule.hosts.torch.dispatch.wiring import Wiring, wiring_of
from ferrule.hosts.torch.instances import Instances
from ferrule.hosts.torch.onnx_nodes import translation
from ferrule.hosts.torch.schema import Key, Schema, key_of
from ferrule.hosts.torch.threads import host_address
from ferrule.plugins.calling.access import host_call
from ferrule.plugins.calling.library import Creator
from ferrule.plugins.calling.plugin import Plugin
from ferrule.runtime import torch_internals
from ferrule.runtime.torch_calls import (
    follow_optimizers,
    needs_gradient,
    no_gradient,
    record_dependence,
    refuse_tangents,
)

# With any other rule for strides, Inductor passes the arguments by name to functions of its own,
# where a field called `kernel` or `cls` clashes.
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.needs_contiguous_strides
_lock = forks.Lock()
registered: dict[Key, Operator] = {}


def operator(
    plugin: Creator | str,
    version: str = "1",
    namespace: str | None = None,
    *,
    backward: Creator | None = None,
    autocast: Rule | None = None,
) -> Any:
    """The `torch.library` operator of a plugin class, or of the registered plugin with this name.

    It takes the plugin's inputs and fields, with constant arrays as tensors, and then `tactic`.
    `backward` names the plugin that computes its gradients, and `autocast` is its rule under
    `torch.autocast`. Each holds for all later calls of the plugin, until it is given again.
    """
    creator = registry.find(plugin, version, namespace) if isinstance(plugin, str) else plugin
    if not isinstance(creator, Creator):
        raise ArgumentError(
            f"expected a plugin's class or name, but got {plugin!r:.80}. A plugin whose fields are "
            "set goes in a PluginModule"
        )
    if not isinstance(backward, Creator | None):
        raise ArgumentError(f"`backward` must be a plugin's class, but is {backward!r:.80}")
    if autocast is not None:
        check_rule(autocast)
    found = operator_for(key_of(creator))
    if backward is not None:
        second_order = operator_for(key_of(backward)).gradients
        found.gradients.backward = Backward(creator, backward, second_order)
    found.autocast = autocast or found.autocast
    if backward or autocast:
        # PyTorch finds compiled graphs on disk by their operators' names alone.
        derivative = found.gradients.backward and found.gradients.backward.identity
        torch.compiler.config.cache_key_tag += f" {found.key} {found.autocast} {derivative}"
    return found.overload


def operator_for(key: Key) -> Operator:
    schema = Schema(registry.find(*key))
    with _lock:
        known = registered.get(key)
        if known and known.schema.text != schema.text:  # The class has been edited and run again.
            torch_internals.withdraw(registered.pop(key).library)
        if key not in registered:
            registered[key] = Operator(key, schema)
        return registered[key]


def _empty(example: Any, shape: tuple[int, ...], type_code: int) -> Any:
    if example is None:
        return torch.empty(shape, dtype=DTYPES[type_code], device="cpu")
    return example.new_empty(shape, dtype=DTYPES[type_code])


def _is_in_a_loaded_library(wiring: Wiring, schema: Schema) -> bool:
    """Whether `torch.ops.load_library` has given PyTorch this operator, with only its kernel."""
    if any(each.wiring[:2] == wiring[:2] for each in registered.values()):
        return False
    return torch_internals.is_defined(f"{wiring.namespace}::{wiring.name}", schema.text)


class Operator:
    def __init__(self, key: Key, schema: Schema) -> None:
        self.key, self.schema, self.wiring = key, schema, wiring_of(key, schema)
        self.autocast: Rule = "promote"
        self.gradients = Gradients(key[0])
        self._instances = Instances(registry.find(*key), schema)
        self._in_place_inputs = set(map(schema.inputs.index, schema.mutated))
        namespace, name = self.wiring[:2]
        qualified = f"{namespace}::{name}"
        is_loaded = _is_in_a_loaded_library(self.wiring, schema)
        # A library's own kernel cannot ask to hear of an optimizer's steps.
        self._library_arrays = tuple(schema.arrays.values()) if is_loaded else ()
        try:
            self.library = torch.library.Library(namespace, "FRAGMENT")
            if not is_loaded:
                self.library.define(name + schema.text, tags=_TAGS)
                self.library.impl(name, self.run, "CompositeExplicitAutograd")
        except (RuntimeError, ValueError) as error:
            raise PluginError(
                f"{self._instances.creator} cannot become the PyTorch operator {qualified}. Give "
                f"it another name or namespace. PyTorch says: {error}"
            ) from error
        torch.library.register_fake(qualified, self._run_fake, lib=self.library)
        self.overload = self.wiring.overload()
        self.functional = self.overload
        if schema.mutated:
            self.functional = define_functional(
                self.library, self.wiring, schema, self._fake_outputs
            )
        self._backward_mode = torch_internals.autograd_kernel(
            self.overload, self.gradients.compute, self.gradients.save
        )
        self.library.impl(name, self._differentiate, "Autograd", with_keyset=True)
        for dispatch_key in torch_internals.AUTOCAST_KEYS:
            self.library.impl(name, self._cast, dispatch_key)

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
        inputs = self.wiring.inputs_of(arguments)
        for index, value in enumerate(inputs):
            if isinstance(value, list):
                inputs[index] = np.array(value, np.int64)
            elif value is not None and index not in self._in_place_inputs:
                inputs[index] = value.contiguous()
        for position in constants:
            inputs.append(arguments[position])
        return plugin, inputs, len(constants)

    def run(self, *given: Any, **named: Any) -> Any:
        arguments = self.schema.complete(given, named)
        plugin, inputs, constant_count = self.call_of(arguments)
        # A changed array has a new plugin, so its version is always 0.
        tactic, versions = arguments[-1] or 0, (0,) * constant_count
        try:
            outputs = host_call(plugin)(
                tactic, versions, host_address(torch.get_num_threads()), _empty, *inputs
            )
        except OutOfMemoryError:
            if not torch.cuda.is_initialized():
                raise
            # Prepared data comes from the driver, which cannot use what PyTorch has spare.
            torch.cuda.empty_cache()
            outputs = host_call(plugin)(tactic, versions, 0, _empty, *inputs)
        return self.wiring.returned(outputs) if self._in_place_inputs else outputs

    def _run_fake(self, *given: Any) -> Any:
        if self.schema.arrays:
            lower_with_arrays(self.overload, self.schema.arrays.values())
        return self.wiring.returned(self._fake_outputs(*given))

    def _fake_outputs(self, *given: Any) -> Any:
        torch_internals.offer_onnx_translation(self.functional, translation(self.key, self.schema))
        return fake_outputs(*self._call_without_data(self.schema.complete(given)))

    def _call_without_data(self, arguments: Sequence[Any]) -> tuple[Plugin, list[Any], list[Any]]:
        """A plugin that answers for the call's types and shapes, its inputs, and its arrays."""
        schema, creator = self.schema, self._current_instances().creator
        arrays = schema.given(schema.arrays, arguments)
        plugin = plugin_without_arrays(creator, schema.given(schema.settings, arguments), arrays)
        return plugin, self.wiring.inputs_of(arguments), list(arrays.values())

    def _cast(self, *given: Any) -> Any:
        arguments = self.schema.complete(given)
        plugin, inputs, arrays = self._call_without_data(arguments)
        cast = autocast(plugin, [*inputs, *arrays], self.autocast)[: len(inputs)]
        with torch_internals.without_autocast():
            return self.overload(*self.wiring.with_inputs(arguments, cast))

    def _differentiate(self, keys: Any, *given: Any) -> Any:
        """PyTorch's own kernel would drop a tangent, and fail obscurely under `torch.func.grad`."""
        tensors = [*given, *given[self.schema.inputs[-1]]] if self.schema.is_variadic else given
        refuse_tangents(self.key[0], tensors)
        for position in self._library_arrays:
            if position < len(given):
                follow_optimizers(given[position])
        if torch_internals.is_transforming() and needs_gradient(tensors):
            if self.gradients.backward:
                raise PluginError(
                    f"torch.func cannot differentiate {self.key[0]}. Use torch.autograd instead"
                )
            raise no_gradient(self.key[0])
        if not self.schema.mutated:
            return self._backward_mode(keys, *given)
        returned = torch_internals.call_below_autograd(self.overload, keys, given)
        outputs = self.wiring.outputs(given, returned)
        record_dependence(
            self.key[0], tensors, outputs if isinstance(outputs, tuple) else [outputs]
        )
        return returned
