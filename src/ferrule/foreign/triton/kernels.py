"""What `kernel[grid](...)` means in host code, for each of Triton's decorators."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import triton
from triton.runtime import Autotuner, Heuristics, JITFunction, KernelInterface
from triton.tools import tensor_descriptor

from ferrule.compiler.raw_code import GpuOnlyError
from ferrule.errors import ArgumentError, KernelError, did_you_mean
from ferrule.foreign import choices
from ferrule.foreign.triton import compiling
from ferrule.foreign.triton.arguments import rebuilt, specialise
from ferrule.foreign.triton.compiling import Unfit
from ferrule.foreign.triton.cpu import launch_on_cpu
from ferrule.foreign.triton.descriptors import TensorDescriptor
from ferrule.foreign.triton.gpu import launch_on_gpu
from ferrule.ir.nodes import Expr
from ferrule.lang.core import targets
from ferrule.lang.core.authorship import is_own_file
from ferrule.lang.core.context import current, error, require_host
from ferrule.lang.core.provenance import depend_on_the_world
from ferrule.lang.core.values import Value, as_integer, describe
from ferrule.lang.tuning.conditions import call_as_host_code
from ferrule.lang.tuning.configurations import Config, Configurations


def stand_in(value: object) -> object:
    if isinstance(value, KernelInterface):
        return _Kernel(value)
    if value is tensor_descriptor.TensorDescriptor:
        return TensorDescriptor
    if value is tensor_descriptor.TensorDescriptor.from_tensor:
        return TensorDescriptor.from_tensor
    return value


def _give_up(failure: Unfit) -> None:
    raise failure


@dataclass(frozen=True)
class _Call:
    function: JITFunction  # Under all of its decorators.
    grid: object
    named: Mapping[str, object]  # Arguments and options alike.
    if_unfit: Callable[[Unfit], None] = _give_up

    def adding(self, named: Mapping[str, object]) -> _Call:
        return replace(self, named={**self.named, **named})


class _Kernel:
    def __init__(self, kernel: KernelInterface) -> None:
        self._kernel = kernel

    def __call__(self, *args: object, **named: object) -> None:
        raise error("a Triton kernel needs a grid", "launch it from host code as kernel[grid](...)")

    def __getitem__(self, grid: object) -> Callable[..., None]:
        def launch(*args: object, **named: object) -> None:
            require_host("launching a Triton kernel")
            compiling.require_known_release()
            depend_on_the_world()  # On Triton's files and settings. It has a cache of its own.
            function = _undecorated(self._kernel)
            _run(self._kernel, _Call(function, grid, _by_name(function, args, named)))

        return launch


def _undecorated(kernel: KernelInterface) -> JITFunction:
    while isinstance(kernel, Autotuner | Heuristics):
        kernel = kernel.fn
    if not isinstance(kernel, JITFunction):
        hint = "unset TRITON_INTERPRET; Ferrule runs the kernel on the CPU by itself"
        is_interpreted = triton.knobs.runtime.interpret
        raise error(f"Triton's {type(kernel).__name__} cannot be compiled", hint * is_interpreted)
    if kernel.is_gluon():
        raise error(f"`{kernel.__name__}` is a Gluon kernel, which is not supported")
    if kernel.pre_run_hooks:
        raise error(f"`{kernel.__name__}` has a pre-run hook, but a plugin runs without Python")
    return kernel


def _by_name(
    function: JITFunction, args: Sequence[object], named: Mapping[str, object]
) -> dict[str, object]:
    names = function.arg_names
    for name in named.keys() - {*names, *compiling.option_names()}:
        hint = did_you_mean(name, [*names, *compiling.option_names()])
        raise error(f"`{function.__name__}` has no parameter or option `{name}`", hint)
    try:
        function.signature.bind_partial(*args, **{k: named[k] for k in named if k in names})
    except TypeError as failure:
        problem = f"wrong arguments for `{function.__name__}`: {failure}"
        raise error(problem, f"it takes ({', '.join(names)})") from None
    return {**dict(zip(names, args, strict=False)), **named}


def _run(kernel: KernelInterface, call: _Call) -> None:
    run = {Autotuner: _tune, Heuristics: _apply_heuristics}
    step = next((step for kind, step in run.items() if isinstance(kernel, kind)), None)
    _settle(call, functools.partial(step, kernel) if step else _launch)


def _settle(call: _Call, then: Callable[[_Call], None]) -> None:
    """Go on with Python numbers for the constants, in a branch for each of their values."""
    plain = {each.name for each in call.function.params if not each.is_constexpr}

    def mapped(change: Callable[[str, Value], object]) -> dict[str, object]:
        def within(name: str, value: object) -> object:
            if isinstance(value, tuple | list):
                return rebuilt(value, [within(name, item) for item in value])
            return change(name, value) if isinstance(value, Value) else value

        found = {k: v if k in plain else within(k, v) for k, v in call.named.items()}
        for name, value in call.named.items():
            if isinstance(value, TensorDescriptor):  # A copy, which a `pre_hook` may change.
                found[name] = own = copy.copy(value)
                own.block_shape = within(f"{name}.block_shape", value.block_shape)  # type: ignore[assignment]
        return found

    def note(name: str, value: Value) -> None:
        if not choices.is_enumerable(value):
            raise error(
                f"`{name}` of `{call.function.__name__}` must be known while compiling, "
                "but this value is only known at run time",
                "declare its choices, as in ferrule.bucket(n, 256, 1024, 4096), "
                "or take it from a Literal field",
            )
        open_values.append(value)

    def go_on(numbers: Sequence[object]) -> None:
        remaining: Iterator[object] = iter(numbers)
        then(replace(call, named=mapped(lambda *_: next(remaining))))

    open_values: list[Value] = []
    mapped(note)
    choices.for_each_choice(open_values, go_on)


def _ask(function: Callable[..., object], named: Mapping[str, object]) -> object:
    """Call a grid or a heuristic. One that branches on run-time values has to be parsed."""
    try:
        return function(dict(named))
    except KernelError:
        if not inspect.isfunction(function) or is_own_file(function.__code__.co_filename):
            raise
    return call_as_host_code(function, dict(named))


def _apply_heuristics(kernel: Heuristics, call: _Call) -> None:
    for name, heuristic in kernel.values.items():
        # The launch's own value wins, which is how a heuristic's size gets its choices.
        if name not in call.named:
            call = call.adding({name: _ask(heuristic, call.named)})
    _run(kernel.fn, call)


def _tune(kernel: Autotuner, call: _Call) -> None:
    name = call.function.__name__
    for taken in sorted(call.named.keys() & {k for x in kernel.configs for k in x.all_kwargs()}):
        raise error(f"`{taken}` of `{name}` is set by @triton.autotune", "leave it out")
    listed = {repr(ours): (ours, x) for x in _pruned(kernel, call) for ours in [_as_config(x)]}
    configs = [config for _, config in listed.values()]

    def try_in_turn(config: triton.Config, *others: triton.Config) -> None:
        """Triton's tuner passes over what does not fit the GPU, and so does this."""
        if_unfit = (lambda _: try_in_turn(*others)) if others else call.if_unfit
        chosen = replace(call.adding(config.all_kwargs()), if_unfit=if_unfit)

        def run(settled: _Call) -> None:
            if config.pre_hook:
                config.pre_hook(dict(settled.named))
            _run(kernel.fn, settled)

        _settle(chosen, run)

    def launch(ours: Config) -> None:
        config = listed[repr(ours)][1]
        try_in_turn(config, *(other for other in configs if other is not config))

    if len(configs) == 1:
        return try_in_turn(*configs)
    Configurations(name, [ours for ours, _ in listed.values()], ()).launch({}, launch)


def _pruned(kernel: Autotuner, call: _Call) -> Sequence[triton.Config]:
    if not kernel.early_config_prune or len(kernel.configs) == 1:
        return list(kernel.configs)
    name = call.function.__name__
    try:
        kept = list(kernel.early_config_prune(kernel.configs, dict(call.named), **call.named))
    except KernelError as failure:
        raise error(
            f"`early_config_prune` of `{name}` can test only types and constants: "
            f"{failure.problem}",
            f"launch {name}.fn[grid](...) with the constants of a configuration",
        ) from None
    if not kept:
        raise error(f"`early_config_prune` leaves `{name}` no configuration")
    return kept


def _as_config(config: triton.Config) -> Config:
    """What names a configuration's tactic."""

    def plain(value: object) -> object:
        value = value.value if isinstance(value, triton.language.constexpr) else value
        return str(value) if isinstance(value, triton.language.dtype | JITFunction) else value

    try:
        return Config(**{name: plain(value) for name, value in config.all_kwargs().items()})  # type: ignore[arg-type]
    except ArgumentError as failure:
        raise error(f"@triton.autotune's {config} cannot be a tactic: {failure}") from None


def _launch(call: _Call) -> None:
    function, target = call.function, targets.target()
    defaults = {each.name: each.default for each in function.params if each.has_default}
    given = {k: v for k, v in (defaults | dict(call.named)).items() if k in function.arg_names}
    for name in (name for name in function.arg_names if name not in given):
        raise error(f"`{function.__name__}` needs an argument for `{name}`")
    options = {k: v for k, v in call.named.items() if k in compiling.option_names()}
    options["debug"] = options.get("debug", function.debug) or triton.knobs.runtime.debug
    grid = _extents(_ask(call.grid, given) if callable(call.grid) else call.grid)
    request, arguments = specialise(function, given, options)
    try:
        if not targets.runs_on_cpu():
            return launch_on_gpu(request, target.compute_capability, grid, arguments)
        with compiling.optimised_ir(request, target.compute_capability) as module:
            try:
                extents, values = [*map(Value, grid)], [each.value for each in arguments]
                return launch_on_cpu(module, module.get_entry_func_name(), extents, values)
            except KernelError as failure:
                raise GpuOnlyError(failure.span, failure.problem, failure.hint) from None
    except Unfit as failure:
        unfit = failure
    call.if_unfit(unfit)


def _extents(grid: object) -> list[Expr]:
    if not isinstance(grid, tuple | list) or not 1 <= len(grid) <= 3:
        raise error(f"a grid is a tuple of 1 to 3 integers, not {describe(grid)}", "write (n,)")
    padded = (*grid, 1, 1)[:3]
    return [current().share(as_integer(x, "an extent of a grid"), "grid") for x in padded]
