"""Keeps a call that bypasses PyTorch's dispatcher from misleading its tracers and its autograd.

Native code settles the usual call by itself, and comes here only when PyTorch may be watching.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NoReturn, TypeGuard
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ferrule.errors import ArgumentError, PluginError
from ferrule.runtime import torch_internals as internals

version_of = internals.version_of


_prepared: WeakSet[torch.UntypedStorage] = WeakSet()


def follow_optimizers(array: object) -> None:
    """Makes each step of an optimizer count as a write to a constant array that it trains.

    Fused optimizers, and those that go through `.data`, leave a parameter's version as it was.
    """
    if _has_storage(array):
        _watch_steps()
        _prepared.add(array.untyped_storage())


def _has_storage(x: object) -> TypeGuard[Tensor]:
    is_dense = isinstance(x, Tensor) and x.layout is torch.strided
    return is_dense and not internals.has_own_dispatch(type(x))


@cache
def _watch_steps() -> None:
    register_optimizer_step_post_hook(_count_step)


def _count_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():  # A compiled step counts its own writes.
        return
    for group in optimizer.param_groups:
        for each in group["params"]:
            # An optimizer's own hook may have cleared the gradient already.
            is_trained = each.requires_grad or each.grad is not None
            if is_trained and _has_storage(each) and each.untyped_storage() in _prepared:
                torch.autograd.graph.increment_version(each)


def describe_type(kind: type) -> tuple[bool, tuple[object, ...]] | None:
    """For native code: whether tensors of this type are just memory, and what to call on them."""
    if not issubclass(kind, Tensor):
        return None
    is_plain = not internals.has_own_dispatch(kind) and not internals.has_own_functions(kind)
    return is_plain, _for_native_code()


@cache
def _for_native_code() -> tuple[object, ...]:
    return *internals.quick_paths(), Watch


def _tensors(values: Iterable[object]) -> list[Tensor]:
    return [each for each in values if isinstance(each, Tensor)]


def why_operator_is_needed(inputs: Iterable[object]) -> str | None:
    """Why a call on these is right only as an operator of PyTorch's, if that is so."""
    if (name := internals.interceptor()) and not internals.is_only_watched():
        return f"it is called under {name}"
    for tensor in _tensors(inputs):
        if internals.has_own_dispatch(type(tensor)):
            return f"it is given a {type(tensor).__name__}, which is more than its memory"
        if tensor.is_meta:
            return "it is given a tensor on the `meta` device, which has no memory"
    return None


def is_operator_preferred(inputs: Iterable[object]) -> bool:
    """Whether a mode or a subclass would like to see a call, which is right without that too."""
    return internals.is_only_watched() or any(
        internals.has_own_functions(type(tensor)) for tensor in _tensors(inputs)
    )


def refuse_copy(tensor: object, name: str) -> None:
    """Before a tensor's values are copied out of PyTorch, to be a field or a shape."""
    if internals.is_recording():
        raise ArgumentError(
            f"`{name}` is read from a tensor while PyTorch traces, so the graph would keep its "
            "present values for ever. Read it before tracing, or pass Python's numbers"
        )
    if internals.has_own_dispatch(type(tensor)):
        raise ArgumentError(
            f"`{name}` is a {type(tensor).__name__}, whose memory need not hold its values. Pass a "
            "plain tensor"
        )


def no_gradient(callee: str) -> PluginError:
    return PluginError(
        f"{callee} has no gradient. Detach its inputs, or run it under torch.no_grad(). To train "
        "through a plugin, name another with ferrule.torch.operator(plugin, backward=...)"
    )


def needs_gradient(values: Iterable[object]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in _tensors(values))


def refuse_learned_field(callee: str, name: str) -> None:
    """A scalar field is copied out as a number, so no backward pass could notice it later."""
    if torch.is_grad_enabled():
        raise PluginError(
            f"{callee}: the field `{name}` requires a gradient, which a plugin does not have. "
            "Detach it, or run under torch.no_grad()"
        )


def refuse_tangents(callee: str, inputs: Iterable[object]) -> None:
    """Forward mode wants its derivative during the call, so there is no later time to refuse."""
    if internals.has_tangent(inputs):
        raise PluginError(
            f"{callee} has no gradient, but forward-mode AD asks for one. Detach its inputs"
        )


def _refuse(*arguments: Any) -> NoReturn:
    raise PluginError(arguments[-1])


# It fails when it runs, not when it is traced: `torch.compile` traces any model's backward pass.
_library = torch.library.Library("ferrule", "FRAGMENT")
_library.define(
    "no_gradient(Tensor[] gradients, SymInt[] shape, ScalarType dtype, Device device, str problem)"
    " -> Tensor"
)
_library.impl("no_gradient", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake(
    "ferrule::no_gradient",
    lambda _, shape, dtype, device, problem: torch.empty(shape, dtype=dtype, device=device),
    lib=_library,
)
refusal = torch.ops.ferrule.no_gradient.default


def form_of(tensor: Tensor) -> tuple[Sequence[int], torch.dtype, torch.device]:
    """What `refusal` takes of the tensor whose gradient it stands for."""
    return tensor.shape, tensor.dtype, tensor.device


class _Underivable(torch.autograd.Function):  # type: ignore[misc]
    """Says that a tensor was computed from others, in a way that cannot be differentiated."""

    @staticmethod
    def forward(ctx: Any, written: Tensor, callee: str, *sources: Tensor) -> Tensor:
        ctx.mark_dirty(written)
        ctx.ferrule_callee, ctx.forms = callee, [*map(form_of, (written, *sources))]
        return written

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        problem = str(no_gradient(ctx.ferrule_callee))
        written, *sources = (refusal([gradient], *form, problem) for form in ctx.forms)
        return written, None, *sources


def record_dependence(callee: str, inputs: Iterable[object], written: Iterable[object]) -> None:
    """Makes a backward pass through what a call wrote fail, rather than drop the gradient.

    The call itself is not refused: a model's parameters need gradients even in inference.
    """
    sources = [tensor for tensor in _tensors(inputs) if tensor.requires_grad]
    if not sources or not torch.is_grad_enabled():
        return
    # Bases stand for their views, since autograd forbids some kinds of view to change.
    sources = [each if _is_leaf(each) else internals.base_of(each) for each in sources]
    for tensor in _tensors(written):
        base = internals.base_of(tensor)
        # A buffer that is used again and again must not collect a history without end.
        is_marked = hasattr(base.grad_fn, "ferrule_callee")
        if base.is_floating_point() and not (is_marked or base.is_inference() or _is_leaf(tensor)):
            _Underivable.apply(base, callee, *sources)


def _is_leaf(tensor: Tensor) -> bool:
    """Whether it is a parameter or the like, or a view of one. It starts every history."""
    return bool(tensor.requires_grad and internals.base_of(tensor).is_leaf)


class Watch:
    """One call of a kernel or an engine, which have no operator. `TensorReader` drives it."""

    def __init__(self, callee: str) -> None:
        self._callee = callee
        self._tensors: list[Tensor] = []

    def admit(self, tensor: Tensor, name: str) -> None:
        if reason := why_operator_is_needed([tensor]):
            raise ArgumentError(
                f"PyTorch cannot see what {self._callee} does with `{name}`, and {reason}. Call it "
                "from a torch.library.custom_op, or use a plugin's ferrule.torch.operator"
            )
        refuse_tangents(self._callee, [tensor])
        self._tensors.append(tensor)

    def finish(self, written: Sequence[Tensor]) -> None:
        record_dependence(self._callee, self._tensors, written)
