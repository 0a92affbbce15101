"""Every use of PyTorch's private API, so that a new release has one file to be checked against.

The exceptions are the members that a subclass of `nn.Module` uses or overrides, such as `_buffers`,
the mark that `traceable` sets in `plugins/calling/watched.py`, which must not import PyTorch, and
Inductor's lowering in `hosts/torch/dispatch/inductor.py`.
"""

from __future__ import annotations

import ctypes
import operator
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad

from ferrule.ir.types import TYPE_CODES

# While one of these dispatch keys is on for a thread, something must see each of its operators.
_INTERCEPTORS = {
    "Tracer": "torch.jit.trace",
    "PreDispatch": "torch.export or make_fx",
    "FuncTorchDynamicLayerFrontMode": "a torch.func transform",
    "Python": "a tracer or another dispatch mode",
    "Functionalize": "functionalization",
}
_KEYS = {torch._C._dispatch_key_parse(key): name for key, name in _INTERCEPTORS.items()}
AUTOCAST_KEYS = "AutocastCPU", "AutocastCUDA"
_AUTOCAST = [torch._C._dispatch_key_parse(key) for key in AUTOCAST_KEYS]
_AUTOCAST_SET = torch._C.DispatchKeySet(_AUTOCAST[0]) | torch._C.DispatchKeySet(_AUTOCAST[1])
_HOOKS = {
    "_forward_pre_hooks": "forward pre-hook",
    "_forward_hooks": "forward hook",
    "_backward_pre_hooks": "backward pre-hook",
    "_backward_hooks": "backward hook",
    "_state_dict_pre_hooks": "state_dict hook",
    "_state_dict_hooks": "state_dict hook",
    "_load_state_dict_pre_hooks": "load_state_dict hook",
    "_load_state_dict_post_hooks": "load_state_dict hook",
}

# The code that is on the stack throughout the call of any module.
MODULE_CALL = torch.nn.Module._call_impl.__code__

# How often PyTorch has seen a tensor written. It raises RuntimeError for an inference tensor.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
is_autocasting: Callable[[], bool] = torch._C._is_any_autocast_enabled


def symbol_address(name: str) -> int:
    """Of a function in PyTorch's libraries or those that they link, or 0."""
    function = getattr(ctypes.CDLL(torch._C.__file__), name, 0)
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class QuickPaths(NamedTuple):
    """What native code uses on every call, in the order of `Torch` in native/torch.h."""

    is_negated: object
    # Inductor's code allocates with these, at half the cost of `torch.empty`, which serves if a
    # release drops them. DLPack's allocator will not do: `record_stream` ignores its tensors.
    empty_on_cpu: object
    empty_on_cuda: object
    dtypes: tuple[object, ...]
    count_writes: object
    level_owner: object  # Its attribute `level_name` is the level of forward-mode AD, or -1.
    level_name: str
    # C++ functions that read the thread's state in nanoseconds. Without them each call asks Python.
    is_key_included: int
    is_grad_enabled: int
    keys: bytes
    is_key_excluded: int
    autocast_keys: bytes


def quick_paths() -> QuickPaths:
    guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
    return QuickPaths(
        Tensor.is_neg,
        getattr(guards, "_empty_strided_cpu", None),
        getattr(guards, "_empty_strided_cuda", None),
        tuple(getattr(torch, name) for name in sorted(TYPE_CODES, key=TYPE_CODES.__getitem__)),
        torch._C._increment_version,
        forward_ad,
        "_current_level",
        symbol_address("_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE"),
        symbol_address("_ZN3c108GradMode10is_enabledEv"),
        bytes(map(int, _KEYS)),
        symbol_address("_ZN3c104impl28tls_is_dispatch_key_excludedENS_11DispatchKeyE"),
        bytes(map(int, _AUTOCAST)),
    )


def interceptor() -> str | None:
    """What must see each operator that this thread runs, if anything."""
    is_on = torch._C._dispatch_tls_is_dispatch_key_included
    return next((name for key, name in _KEYS.items() if is_on(key)), None)


def is_only_watched() -> bool:
    """Whether all that intercepts operators is dispatch modes which neither trace nor fake them.

    A FLOP counter or a logger is one. A call that it does not see still gives the right result.
    """
    is_on, modes = torch._C._dispatch_tls_is_dispatch_key_included, torch._C._TorchDispatchModeKey
    return [key for key in _KEYS if is_on(key)] == [torch._C.DispatchKey.Python] and not any(
        map(torch._C._get_dispatch_mode, modes.__members__.values())
    )


def is_recording() -> bool:
    """Whether this thread's operators go into a graph, which will later run on other values."""
    proxy = torch._C._TorchDispatchModeKey.PROXY
    return bool(
        torch._C._is_tracing()
        or torch._C._get_dispatch_mode(proxy)
        or torch._ops._get_dispatch_mode_pre_dispatch(proxy)
    )


def without_autocast() -> Any:
    """A context, several times as quick to enter as `torch.autocast(enabled=False)`."""
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_SET)


def is_transforming() -> bool:
    """Whether this thread is inside `torch.func.grad`, `vmap` or their like."""
    return bool(torch._C._are_functorch_transforms_active())


def is_unobserved(x: Any) -> bool:
    """Whether PyTorch's dispatcher would do nothing with a call on `x` but pass it on.

    It takes as long over that as a small layer takes to run.
    """
    return not (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or x.requires_grad
        or x.is_meta
        or torch.overrides.has_torch_function_unary(x)
        or x.is_neg()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )


def has_own_dispatch(kind: Any) -> bool:
    """Whether a tensor of this type is more than its memory, as a FakeTensor or a DTensor is."""
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def has_own_functions(kind: Any) -> bool:
    """Whether a subclass has written a `__torch_function__`."""
    found, inherited = kind.__torch_function__, vars(Tensor)["__torch_function__"].__func__
    is_off = found is torch._C._disabled_torch_function_impl
    return not is_off and getattr(found, "__func__", None) is not inherited


def has_tangent(values: Iterable[object]) -> bool:
    """Whether forward-mode AD carries a derivative along with any of these."""
    return forward_ad._current_level >= 0 and any(
        isinstance(each, Tensor) and forward_ad.unpack_dual(each).tangent is not None
        for each in values
    )


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that autograd takes this one to be a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def as_constant(real: Tensor, inputs: Sequence[object]) -> Tensor:
    """A real tensor, in a form that may meet `inputs` in an operator even if they are fake."""
    mode = torch._guards.detect_fake_mode(inputs)
    if mode is None or mode.allow_non_fake_inputs:
        return real
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is None:
        return mode.from_tensor(real, static_shapes=True)
    return torch.ops.aten.lift_fresh(real)


def is_expanded_in_graph(tensor: Tensor, axis: int) -> bool:
    """Whether the graph that is being recorded itself repeats one element along this axis."""
    from torch.fx.experimental import proxy_tensor

    mode = proxy_tensor.get_proxy_mode()
    slot = mode and proxy_tensor.get_proxy_slot(tensor, mode.tracer, None)
    aten = torch.ops.aten
    expansions = aten.expand.default, aten.expand_as.default, aten.broadcast_to.default
    if not slot or (node := slot.proxy.node).target not in expansions:
        return False
    extents = (1,) * tensor.ndim + tuple(node.args[0].meta["val"].shape)
    return isinstance(extent := extents[axis - tensor.ndim], int) and extent == 1


def break_graph(reason: str) -> None:
    """For code that Dynamo traces. With `fullgraph`, it is an error that gives the reason."""
    torch._dynamo.graph_break(msg=reason)


def offer_onnx_translation(overload: Any, translate: Callable[..., Any]) -> None:
    """Adds to the table of the ONNX export that is running, unless its caller gave an entry.

    The exporter makes its table before it traces, and so before an operator's first use defines it.
    """
    if not torch.onnx.is_in_onnx_export():
        return
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "torch.onnx._internal.exporter._core" and (
            table := frame.f_locals.get("registry")
        ):
            if not table.is_registered(overload):
                table.register_op(overload, translate)
            return


def functionalize_for_onnx(
    overload: Any, replacement: Callable[..., Any], library: torch.library.Library
) -> None:
    """ONNX export has no translation for what PyTorch itself makes of a mutating operator."""

    def rule(mode: Any, function: Any, types: Any, given: Any, named: Any) -> Any:
        if not torch.onnx.is_in_onnx_export():
            return mode.__torch_dispatch__(function, types, given, named)
        with mode:
            return replacement(*given, **named)

    torch.library.register_torch_dispatch(overload, FunctionalTensorMode, rule, lib=library)


def is_defined(name: str, signature: str) -> bool:
    """Whether PyTorch has an operator of this qualified name, with just these parameters."""
    wanted = torch._C.parse_schema(name + signature)
    return wanted in torch._C._jit_get_schemas_for_operator(name)


def require_at_most(size: Any, bound: Any) -> None:
    torch._check(size <= bound)


def withdraw(library: torch.library.Library) -> None:
    """Removes its operators now, rather than when it is collected."""
    library._destroy()


def autograd_kernel(
    overload: Any, backward: Callable[..., Any], setup_context: Callable[..., None]
) -> Callable[..., Any]:
    """The kernel that `torch.library.register_autograd` would register. It takes a key set."""
    autograd = torch._library.autograd
    kernel: Callable[..., Any] = autograd.make_autograd_impl(
        overload, autograd.Info(backward, setup_context)
    )
    return kernel


def call_below_autograd(overload: Any, keys: Any, given: Sequence[object]) -> Any:
    """Under `torch.no_grad()` instead, `torch.compile` would hide its writes from autograd."""
    with torch._C._AutoDispatchBelowAutograd():
        return overload.redispatch(keys & torch._C._after_autograd_keyset, *given)


def hooks_of(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """Each hook of the module itself, after the name of its kind."""
    for attribute, kind in _HOOKS.items():
        for hook in getattr(module, attribute).values():
            is_wrapped = isinstance(hook, torch.nn.modules.module._WrappedHook)
            yield kind, hook.hook if is_wrapped else hook
