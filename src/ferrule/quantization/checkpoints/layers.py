"""What the readers of a layer share. Their errors are `ArgumentError`, and name no file."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from ferrule.errors import ArgumentError
from ferrule.quantization.checkpoints.tensors import Stored
from ferrule.quantization.formats import Scheme

if TYPE_CHECKING:
    from ferrule.quantization.weights import QuantizedWeight

# These round activations or the KV cache, which are exact here or have scales of their own.
ACTIVATION_PARTS = frozenset(
    f"{what}_{part}"
    for what in ("input", "output", "activation", "q", "k", "v", "kv")
    for part in ("scale", "global_scale", "zero_point")
)


class Layer(NamedTuple):
    """One that has been found to be readable, by all but its codes."""

    shape: tuple[int, int]
    scheme: Scheme
    read: Callable[[type[QuantizedWeight]], QuantizedWeight]  # The class imports this package.
    is_reordered: bool = False


class Parts:
    """A layer's tensors, by their names within it."""

    def __init__(self, layer: str, tensors: dict[str, Stored]) -> None:
        self._prefix, self._tensors = f"{layer}." if layer else "", tensors

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Stored:
        if name not in self._tensors:
            raise ArgumentError(f"there is no tensor {self._prefix + name!r}. Is a file missing?")
        return self._tensors[name]

    def optional(self, name: str) -> NDArray[Any] | None:
        return self[name].read() if name in self else None

    def matrix(self, name: str, *dtypes: str) -> Stored:
        tensor = self[name]
        is_right = tensor.dtype.name in dtypes if dtypes else "float" in tensor.dtype.name
        if not is_right or len(tensor.shape) != 2 or not tensor.nbytes:
            raise ArgumentError(
                f"`{name}` must be a matrix of {' or '.join(dtypes) or 'floats'}, but is "
                f"{tensor.dtype} of shape {tensor.shape}"
            )
        return tensor

    def refuse_others(self, *known: str) -> None:
        if others := sorted(self._tensors.keys() - {"bias", *known} - ACTIVATION_PARTS):
            raise ArgumentError(
                f"it has the tensor `{others[0]}`, which Ferrule would not apply to its weights"
            )
