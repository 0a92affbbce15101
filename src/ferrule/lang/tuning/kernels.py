"""`ferrule.tune`: a `@T.jit` kernel with a list of configurations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ferrule.errors import ArgumentError, did_you_mean
from ferrule.lang.core.annotations import BufferType
from ferrule.lang.parser.diagnostics import bind_arguments
from ferrule.lang.parser.functions import JitFunc, PrimFunc, require_launch_context
from ferrule.lang.parser.handles import Handle
from ferrule.lang.parser.source import Scope
from ferrule.lang.tuning.configurations import Config, Configurations


class TunedKernel(JitFunc):
    """A template whose launches leave out the constants that its configurations give.

    A launch that names one of those constants is of the plain kernel, and is not tuned.
    """

    def __init__(self, kernel: JitFunc, configs: tuple[Config, ...]) -> None:
        self._source, self.name, self._specialized = kernel._source, kernel.name, {}
        functools.update_wrapper(self, self._source.function)
        self._kernel = kernel
        signature = self._source.signature
        self._configurations = Configurations(self.name, configs, signature.parameters)
        self._first = configs[0]
        self._tuned = {name for config in configs for name in config.constants}
        for name in self._tuned - signature.parameters.keys():
            hint = did_you_mean(name, signature.parameters)
            raise ArgumentError(f"`{self.name}` has no parameter `{name}`. {hint}".strip())
        parameters = signature.parameters.values()
        required = {each.name for each in parameters if each.default is each.empty}
        for config in configs:
            for name in sorted((self._tuned & required) - config.constants.keys()):
                raise ArgumentError(f"{config} of `{self.name}` needs a value for `{name}`")
        self._untuned = signature.replace(
            parameters=[each for each in parameters if each.name not in self._tuned]
        )
        self._defaults = {
            each.name: each.default for each in parameters if each.default is not each.empty
        }

    def __call__(self, *args: Any, **options: Any) -> None:
        if not self._tuned.isdisjoint(options):
            return self._kernel(*args, **options)
        require_launch_context(self.name, f"{self.name}.specialize(...)")
        self._launch(bind_arguments(self.name, self._untuned, args, options))

    def _launch(self, arguments: Mapping[str, object]) -> None:
        def launch(config: Config) -> None:
            bound = self._source.signature.bind_partial()
            bound.arguments.update({**self._defaults, **arguments, **config.constants})
            self._kernel(*bound.args, **bound.kwargs)

        self._configurations.launch({**self._defaults, **arguments}, launch)

    def specialize(self, **constants: Any) -> PrimFunc:
        """As for any template. The kernel's host code chooses a configuration as tactic 0 does."""
        if not self._tuned.isdisjoint(constants):
            return self._kernel.specialize(**constants)
        for name in sorted(name for name in self._tuned if self._roles[name] != "constant"):
            raise ArgumentError(f"`{name}` of `{self.name}` must be a T.constexpr to be tuned")
        # The parameters' annotations are read with the first configuration's constants.
        return super().specialize(**constants, **self._first.constants)

    def _instantiate(self, constants: Mapping[str, Any], arrivals: Mapping[str, Any]) -> PrimFunc:
        def launch(scope: Scope) -> None:
            arguments = {name: scope.lookup(name) for name in self._untuned.parameters}
            for name, value in arguments.items():
                if isinstance(value, Handle):
                    arguments[name] = value.match(BufferType(None, None), name)
            self._launch(arguments)

        return PrimFunc(self._source, constants, arrivals, in_place_of_body=launch)


def tune(*configs: Config) -> Callable[[JitFunc], JitFunc]:
    """Give a `@T.jit` kernel configurations, which become tactics of the plugins that launch it."""

    def decorate(kernel: JitFunc) -> JitFunc:
        if type(kernel) is not JitFunc:
            raise ArgumentError(f"@ferrule.tune goes once, above @T.jit, not on {kernel!r:.80}")
        return TunedKernel(kernel, configs)

    for config in configs:
        if not isinstance(config, Config):
            raise ArgumentError(
                f"expected @ferrule.tune(ferrule.Config(...), ...), but got {config!r:.80}"
            )
    return decorate
