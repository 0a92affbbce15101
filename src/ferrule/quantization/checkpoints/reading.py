"""A checkpoint's tensors, and the quantized layers among them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from ferrule.errors import ArgumentError, FileError, did_you_mean
from ferrule.files import PathLike, as_path
from ferrule.quantization.checkpoints.floats import holds_floats, read_floats
from ferrule.quantization.checkpoints.integers import read_compressed_tensors, read_gptq_or_awq
from ferrule.quantization.checkpoints.layers import Layer, Parts
from ferrule.quantization.checkpoints.settings import OURS, Settings
from ferrule.quantization.checkpoints.tensors import Stored, stored_tensors

if TYPE_CHECKING:
    from ferrule.quantization.weights import QuantizedWeight

# Every quantized layer has one of these tensors.
_MARKS = "qweight", "weight_packed", "weight_scale", "weight_scale_inv"


def owner(key: str) -> str:
    return key.rpartition(".")[0]


class Checkpoint:
    """A safetensors file, or a folder of them, with the settings that lie beside it."""

    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        self.tensors = stored_tensors(self.path)
        self.settings = Settings(self.path if self.path.is_dir() else self.path.parent)
        if self.settings.method == "mxfp4":
            self._unstack_experts()
        if not self.layers and self.settings.method != OURS:
            if any(key.endswith(".scales") for key in self.tensors):
                raise FileError(
                    f"{path} seems to hold the `state_dict` of a model that Ferrule converted, but "
                    "no config.json names its formats. Convert a model in the same way, and call "
                    "its load_state_dict"
                )
            raise FileError(
                f"{path} has no quantized layers. For float weights, use ferrule.quantize or "
                "ferrule.torch.quantize_model"
            )

    def _unstack_experts(self) -> None:
        """gpt-oss's `experts.down_proj_blocks` becomes `experts.0.down_proj.weight`, and so on."""
        for name in [key[:-7] for key in self.tensors if key.endswith("_blocks")]:
            codes = self.tensors.pop(f"{name}_blocks")
            scales, bias = (self.tensors.pop(f"{name}_{each}", None) for each in ("scales", "bias"))
            if (
                scales is None
                or len(scales.shape) != 3
                or codes.shape != (*scales.shape, 16)
                or (bias and bias.shape != codes.shape[:2])
            ):
                raise FileError(
                    f"{self.path}: `{name}` needs blocks of [E, N, K / 32, 16], scales of [E, N, "
                    "K / 32] and, if it has one, a bias of [E, N]"
                )
            rows = replace(codes, shape=(*codes.shape[:2], 16 * codes.shape[2]))
            stacked = {"weight": rows, "weight_scale": scales} | ({"bias": bias} if bias else {})
            experts, _, projection = name.rpartition(".")
            self.tensors |= {
                f"{experts}.{index}.{projection}.{part}": tensor[index]
                for part, tensor in stacked.items()
                for index in range(codes.shape[0])
            }

    @cached_property
    def layers(self) -> dict[str, dict[str, Stored]]:
        """Each quantized layer's tensors, by their names within it."""
        marked = (owner(key) for key in self.tensors if key.rpartition(".")[2] in _MARKS)
        layers: dict[str, dict[str, Stored]] = {name: {} for name in marked}
        for key, tensor in self.tensors.items():
            home = owner(key)
            while home and home not in layers:
                home = owner(home)
            if home in layers:
                layers[home][key.removeprefix(f"{home}.")] = tensor
        return layers

    def rename(self, new_name: Callable[[str], str | None]) -> None:
        """A tensor whose new name is None is left out."""
        renamed: dict[str, Stored] = {}
        for key, tensor in self.tensors.items():
            name = new_name(key)
            if name is not None and renamed.setdefault(name, tensor) is not tensor:
                raise FileError(
                    f"`{renamed[name].key}` and `{key}` of {self.path} would both be `{name}`"
                )
        self.tensors = renamed
        vars(self).pop("layers", None)

    def layer(self, name: str) -> Layer:
        """It refuses whatever is unsupported, and reads no codes."""
        if self.settings.method == OURS:
            raise FileError(
                f"{self.path} is a model that Ferrule saved. Load it with ferrule.torch, and call "
                "the layer's quantized_weight()"
            )
        if not isinstance(name, str) or name not in self.layers:
            first = next(iter(self.layers))
            hint = did_you_mean(str(name), self.layers) or f"its first is {first!r}"
            raise FileError(f"{self.path} has no quantized layer {name!r}; {hint}")
        parts = Parts(name, self.layers[name])
        with self.blaming(name):
            if "qweight" in parts:
                return read_gptq_or_awq(parts, self.settings)
            read = read_floats if holds_floats(parts) else read_compressed_tensors
            return read(parts, self.settings)

    def weight(self, name: str, kind: type[QuantizedWeight]) -> QuantizedWeight:
        with self.blaming(name):
            return self.layer(name).read(kind)

    def bias(self, name: str, rows: int, is_expected: bool) -> Stored | None:
        """A layer has one only if the model expects it to. Errors are `ArgumentError`."""
        stored = self.tensors.get(key := f"{name}.bias")
        if not is_expected:
            # Some packers store a bias of zeros for a layer that has none.
            if stored is not None and stored.read().any():
                raise ArgumentError(
                    f"there is a `{key}`, but the model has no bias there. Give it one, or remove "
                    "the tensor"
                )
            return None
        if stored is None:
            raise ArgumentError(f"there is no bias for `{name}`, which has one in the model")
        is_float = "float" in stored.dtype.name and stored.dtype.itemsize > 1
        if stored.shape != (rows,) or not is_float:
            raise ArgumentError(
                f"`{key}` must be {rows} floats of 16 bits or more, but is {stored.dtype} of shape "
                f"{stored.shape}"
            )
        return stored

    def input_scale(self, name: str) -> float | None:
        """The scale that was calibrated for a layer's activations, if they have no zero point."""
        parts = Parts(name, self.layers.get(name, {}))
        points = parts.optional("input_zero_point")
        scale = parts.optional("input_scale" if "input_scale" in parts else "activation_scale")
        if scale is None or scale.size != 1 or (points is not None and points.any()):
            return None
        return float(scale.item())

    @contextmanager
    def blaming(self, layer: str) -> Iterator[None]:
        try:
            yield
        except ArgumentError as error:
            raise FileError(f"{self.path}: the layer {layer!r} cannot be read: {error}") from None
