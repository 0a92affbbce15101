"""A linear layer with integer, FP8 or FP4 weights."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ferrule.errors import ArgumentError
from ferrule.hosts.torch.converting.float_layers import added_behaviour, matrix_of
from ferrule.hosts.torch.modules import ArrayModule, to_tensor
from ferrule.hosts.torch.operators import operator_for, registered
from ferrule.hosts.torch.replaced_weight import ReplacedWeight, is_read_by_a_model
from ferrule.quantization.activations import rounding_fields
from ferrule.quantization.formats import E4M3, E8M0, Block, Scheme, scheme_of
from ferrule.quantization.packing import unpack_codes
from ferrule.quantization.weights import QuantizedWeight, quantize
from ferrule.runtime.torch_internals import is_unobserved

# Texts in a `state_dict`, for what the shapes of its arrays do not tell.
_FORMAT, _ACTIVATIONS = "format", "activations"
OPTIONAL_STATE = _FORMAT, _ACTIVATIONS, "input_order", "global_divisor"
_INTEGERS, _FLOATS, _W8A8 = (
    (f"{kind}MatmulPlugin", "1", "ferrule") for kind in ("Quantized", "FloatQuantized", "W8A8")
)


class QuantizedLinear(ArrayModule):
    """Stands in for `nn.Linear` at inference. Made directly, it is all zeros until it is loaded.

    On a GPU the buffer `weight` stays in host memory, so that the GPU holds the codes only once,
    packed for its kernels.
    """

    _key = _INTEGERS
    _array_names: tuple[str, ...] = "weight", "scales", "zero_points"
    # No kernel reads `global_divisor`: `scales` has its reciprocal, which does not give it back.
    _other_typed_names = "input_order", "global_divisor"
    _float_format: str | None = None
    block: Block = None  # Of FP8 and FP4 weights.
    input_order: Any
    # Both are set by `round_activations`.
    activations: str | None = None
    activation_scale: str | float | None = None
    int8_activations = False  # Lets a CPU round x to int8, which is faster but not exact.
    # In a converted model: the layer's name there, and the shape and type that its weight had.
    _replaces: tuple[str, tuple[int, ...], Any] | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        bits: int = 8,
        group_size: int | None = None,
        symmetric: bool = True,
        format: str | None = None,
        block: Block = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        scheme = scheme_of(bits, group_size, bool(symmetric), format, block)
        if in_features < 1 or out_features < 0:
            raise ArgumentError(
                f"a layer needs at least one input feature, and cannot be {out_features} x "
                f"{in_features}"
            )
        self.in_features, self.out_features = in_features, out_features
        self.bits, self.group_size = scheme.format.bits, scheme.group_size
        if scheme.format.float_type is not None:
            self._float_format, self.block = scheme.format.name, scheme.block
            self._key = _FLOATS
            self._array_names = "weight", "scales", "e4m3_scales", "e8m0_scales"
        operator_for(self._key)
        shapes = _array_shapes(scheme, out_features, in_features)
        with torch.inference_mode(False):
            is_gpu = torch.empty(0, device=device).is_cuda
            for name in dict.fromkeys(
                (*self._array_names, "zero_points", *self._other_typed_names)
            ):
                kind = torch.float32 if name == "scales" else torch.int8
                home = "cpu" if is_gpu and name == "weight" else device
                zeros = (
                    torch.zeros(shapes[name], dtype=kind, device=home) if name in shapes else None
                )
                self.register_buffer(name, zeros)
            offsets = torch.zeros(out_features, dtype=dtype, device=device) if bias else None
            self.register_buffer("bias", offsets)

    @property
    def format(self) -> str:
        return self._float_format or f"int{self.bits}"

    def round_activations(
        self, activations: str | None, scale: str | float | None = None
    ) -> QuantizedLinear:
        """Makes calls round x as these options of `ops.quantized_matmul` do. Returns the layer."""
        if activations is None and scale is None:
            key = _FLOATS if self._float_format else _INTEGERS
        else:
            scheme = scheme_of(**format_of(self))
            key, self._rounding = _W8A8, rounding_fields(scheme, activations, scale)
        if key != self._key:  # Another plugin has other tactics.
            self._key, self._pinned_tactic = operator_for(key).key, None
        scale = scale if isinstance(scale, str | None) else float(scale)
        self.__dict__.update(activations=activations, activation_scale=scale)
        return self

    @classmethod
    def from_weight(
        cls, weight: QuantizedWeight, bias: Any = None, *, device: Any = "cpu"
    ) -> QuantizedLinear:
        if not isinstance(weight, QuantizedWeight):
            raise ArgumentError(
                f"`weight` must be a QuantizedWeight, but is a {type(weight).__name__}. Make one "
                "with ferrule.quantize"
            )
        rows, columns = weight.shape
        layer = cls(columns, rows, bias=False, **format_of(weight), device="meta")
        fields = weight.fields()
        with torch.inference_mode(False):
            for name in layer._array_names:
                if (blank := getattr(layer, name)) is not None:
                    array = to_tensor(fields[name])
                    array = array.repeat(blank.numel()) if array.numel() == 1 else array
                    setattr(layer, name, array.view(blank.shape))
            if weight.input_order is not None:
                layer.input_order = to_tensor(weight.input_order)
            if weight.global_divisor is not None:
                layer.global_divisor = (
                    to_tensor(weight.global_divisor).view(-1, 1).expand(rows, 1).clone()
                )
            if bias is not None:
                layer.bias = torch.as_tensor(bias).detach().clone()
                if layer.bias.shape != (rows,):
                    raise ArgumentError(
                        f"`bias` must have shape ({rows},), but has {tuple(layer.bias.shape)}"
                    )
        moved: QuantizedLinear = layer.to(device)
        return moved

    @classmethod
    def from_linear(
        cls,
        linear: Any,
        bits: int = 8,
        group_size: int | None = None,
        symmetric: bool = True,
        *,
        format: str | None = None,
        block: Block = None,
    ) -> QuantizedLinear:
        """Rounds an `nn.Linear` as `ferrule.quantize` does. The result is on the same device."""
        if not isinstance(linear, torch.nn.Linear):
            raise ArgumentError(f"expected an nn.Linear, but got a {type(linear).__name__}")
        if behaviour := added_behaviour(linear, torch.nn.Linear):
            raise ArgumentError(
                f"this layer does more than multiply by its weight: {behaviour}. To quantize the "
                "weight alone, use QuantizedLinear.from_weight(ferrule.quantize(...), bias)"
            )
        rounding: dict[str, Any] = {"bits": bits, "group_size": group_size, "symmetric": symmetric}
        return cls._from_floats(
            matrix_of(linear), linear.bias, **rounding, format=format, block=block
        )

    @classmethod
    def _from_floats(
        cls, matrix: Any, bias: Any, *, clip: bool = False, **rounding: Any
    ) -> QuantizedLinear:
        if matrix.is_meta:  # Only the shapes, for a quantized `state_dict` to be assigned to.
            rows, columns = matrix.shape
            return cls(
                columns, rows, bias is not None, **rounding, device="meta", dtype=matrix.dtype
            )
        weight = quantize(matrix.detach().cpu().contiguous(), **rounding, clip=clip)
        return cls.from_weight(weight, bias, device=matrix.device)

    def quantized_weight(self) -> QuantizedWeight:
        """A copy of the layer's weights."""
        if self.weight.is_meta:
            raise ArgumentError("the layer is on the `meta` device, and has no weights yet")
        if self._float_format:
            narrow = self.e8m0_scales if self.e4m3_scales is None else self.e4m3_scales
            whole = {} if self.e4m3_scales is None else {"global_scale": self.scales.cpu()}
            divisor = None if self.global_divisor is None else self.global_divisor.cpu()
            if divisor is not None and torch.equal(1 / divisor, self.scales.cpu()):
                whole = {"global_divisor": divisor}  # `scales` has not been changed since.
            return QuantizedWeight.from_packed(
                self.weight.cpu(),
                (self.scales if narrow is None else narrow).cpu(),
                self._float_format,
                block=self.block,
                in_features=self.in_features,
                **whole,
            )
        stored, points = (
            None if array is None else array.cpu().view(torch.uint8).numpy()
            for array in (self.weight, self.zero_points)
        )
        assert stored is not None
        codes = unpack_codes(stored, self.in_features, self.bits, signed=points is None)
        return QuantizedWeight(
            codes,
            self.scales.cpu(),
            points,
            self.bits,
            self.group_size,
            input_order=None if self.input_order is None else self.input_order.cpu(),
        )

    def forward(self, x: Any = None, input: Any = None) -> Any:
        return self._multiply(input if x is None else x, None)  # nn.Linear calls it `input`.

    def _multiply(self, x: Any, output_dtype: str | None) -> Any:
        buffers = self._buffers  # Much quicker than attributes, which go through `__getattr__`.
        scales, bias, order = buffers["scales"], buffers["bias"], buffers["input_order"]
        if order is not None:
            if x.shape[-1] != self.in_features:
                raise ArgumentError(
                    f"x has shape {tuple(x.shape)}, but the weights take a last axis of "
                    f"{self.in_features}"
                )
            x = x.index_select(-1, order)
        is_constant = not (scales.requires_grad or (bias is not None and bias.requires_grad))
        if self._in_place_of_operator is not None:
            multiply = self._in_place_of_operator
        elif is_constant and is_unobserved(x):
            multiply = registered[self._key].run
        else:
            multiply = getattr(torch.ops.ferrule, self._key[0]).default
        if self._float_format or self.activations:
            if self.activations:
                fields = self._rounding
            else:
                fields = {name: buffers[name] for name in ("e4m3_scales", "e8m0_scales")}
                fields["bits"] = self.bits
            return multiply(
                x,
                buffers["weight"],
                scales,
                self.out_features,
                self.in_features,
                bias,
                group_size=self.group_size,
                group_rows=self.block[0] if isinstance(self.block, tuple) else None,
                beta=None if bias is None else 1.0,
                output_dtype=output_dtype,
                tactic=self._pinned_tactic,
                **fields,
            )
        return multiply(
            x,
            buffers["weight"],
            scales,
            bias,
            buffers["zero_points"],
            bits=self.bits,
            group_size=self.group_size,
            in_features=self.in_features,
            beta=None if bias is None else 1.0,
            output_dtype=output_dtype,
            int8_activations=self.int8_activations,
            tactic=self._pinned_tactic,
        )

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and self._replaces and is_read_by_a_model():
            return ReplacedWeight(*self._replaces, self._buffers["scales"].device)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(value, torch.Tensor) and value.is_floating_point():
            layer = f"`{self._replaces[0]}`" if self._replaces else "a QuantizedLinear"
            raise ArgumentError(
                f"the `weight` of {layer} holds int8 codes, and cannot be given floats. Tie or "
                "load weights before converting"
            )
        if name in ("activations", "activation_scale"):
            raise ArgumentError(f"to set `{name}`, call the layer's round_activations")
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        if self._replaces:
            name, shape, dtype = self._replaces
            self._replaces = name, shape, fn(self.scales.new_empty(0, dtype=dtype)).dtype
        return super()._apply(fn, recurse)

    def _move_array(self, name: str, move: Callable[[Any], Any]) -> Any:
        if name == "weight" and move(self.scales.new_empty(0, dtype=torch.int8)).is_cuda:
            weight = self.weight
            return torch.empty_like(weight, device="cpu") if weight.is_meta else weight.cpu()
        return super()._move_array(name, move)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["_buffers"].setdefault("global_divisor", None)  # Earlier releases had none.
        super().__setstate__(state)

    def _format_text(self) -> str:
        """Integers in groups of a power of two need none, since the shapes tell those apart."""
        if self._float_format:
            return f"{self.format}, block={self.block!r}"
        size = self.group_size or self.in_features
        is_plain = size >= self.in_features or size.bit_count() == 1
        return "" if is_plain else f"{self.format}, group_size={size}"

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._save_to_state_dict(state, prefix, *rest)
        rounding = self.activations and json.dumps([self.activations, self.activation_scale])
        for key, text in (_FORMAT, self._format_text()), (_ACTIVATIONS, rounding):
            if text:
                state[prefix + key] = to_tensor(np.frombuffer(text.encode(), "u1"))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        stored, rounding = (_text(state.pop(prefix + key, None)) for key in (_FORMAT, _ACTIVATIONS))
        has_codes = getattr(state.get(prefix + "weight"), "dtype", None) == torch.int8
        if (stored or has_codes) and stored != (own := self._format_text()):
            if stored or self._float_format:
                own = own or f"{self.format}, group_size={self.group_size}"
                rest[-1].append(f"{prefix}weight holds {stored or 'integers':.80}, not {own}")
                return
            self._doubt_group_size(prefix)
        if rounding:
            try:
                self.round_activations(*json.loads(rounding))
            except (ArgumentError, ValueError, TypeError) as error:
                rest[-1].append(f"{prefix}{_ACTIVATIONS} is {rounding:.80}: {error}")
                return
        if prefix + "input_order" in state and self.input_order is None:
            self.input_order = torch.arange(self.in_features, device=self.scales.device)
        if prefix + "global_divisor" in state and self.format == "nvfp4":
            self.global_divisor = torch.ones_like(self.scales)
        elif prefix + "scales" in state:
            self.global_divisor = None
        super()._load_from_state_dict(state, prefix, *rest)

    def _doubt_group_size(self, prefix: str) -> None:
        """A state that names no size has a power of two, unless it is of the first release."""
        assert self.group_size is not None
        for size in (1 << self.group_size.bit_length() - less for less in (0, 1)):
            if -(-self.in_features // size) == self.scales.shape[1]:
                warnings.warn(
                    f"{prefix}scales is taken to be for groups of {self.group_size}, but the state "
                    f"does not say so. If it was saved with groups of {size}, results are wrong",
                    stacklevel=2,
                )

    def extra_repr(self) -> str:
        shown = {"in_features": self.in_features, "out_features": self.out_features}
        shown |= {"bias": self.bias is not None, **format_of(self), **activations_of(self)}
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())


def _text(stored: torch.Tensor | None) -> str:
    return "" if stored is None else bytes(stored.byte().flatten().tolist()).decode("latin1")


def activations_of(layer: torch.nn.Module) -> dict[str, Any]:
    """Those of its settings for activations that are not the defaults."""
    names = "activations", "activation_scale", "int8_activations"
    return {name: value for name in names if (value := getattr(layer, name, None))}


def format_of(holder: Scheme | QuantizedWeight | torch.nn.Module) -> dict[str, Any]:
    """The arguments with which `ferrule.quantize` or a `QuantizedLinear` has the same format."""
    name = holder.format.name if isinstance(holder, Scheme) else holder.format
    if not name.startswith("int"):
        return {"format": name, "block": holder.block}
    symmetric = holder.symmetric if isinstance(holder, Scheme) else holder.zero_points is None
    return {"format": name, "group_size": holder.group_size, "symmetric": symmetric}


def _array_shapes(scheme: Scheme, rows: int, columns: int) -> dict[str, tuple[int, int]]:
    """Of those of the plugin's arrays that this scheme uses."""
    blocks = scheme.blocks((rows, columns))
    shapes = {"weight": (rows, -(-columns * scheme.format.bits // 8)), "scales": blocks}
    if scheme.format.scale_type == E4M3:
        return shapes | {"scales": (rows, 1), "e4m3_scales": blocks}
    if scheme.format.scale_type == E8M0:
        return shapes | {"scales": (1, 1), "e8m0_scales": blocks}
    return shapes if scheme.symmetric else shapes | {"zero_points": blocks}
