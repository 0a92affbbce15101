"""An embedding whose table stays in int8 or int4."""

from __future__ import annotations

from functools import cache

import torch

from ferrule.hosts.torch.linear import QuantizedLinear
from ferrule.hosts.torch.modules import TypedArrays
from ferrule.hosts.torch.replaced_weight import ReplacedWeight


class QuantizedEmbedding(TypedArrays, torch.nn.Embedding):
    """PyTorch gathers the rows of codes, and scales only those."""

    _array_names = "codes", "scales", "zero_points"

    @property
    def weight(self) -> ReplacedWeight:
        shape = self.num_embeddings, self.embedding_dim
        return ReplacedWeight(self._name, shape, self._like.dtype, self._like.device)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        def rows(table: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.embedding(ids, table)

        codes, width = rows(self.codes), self.embedding_dim
        if self.zero_points is not None:
            codes = codes.view(torch.uint8)
        if self.bits == 4:
            codes = torch.stack([codes << 4 >> 4, codes >> 4], -1).flatten(-2)[..., :width]
        groups = torch.arange(width, device=ids.device) // (self.group_size or width)
        values = codes.float()
        if self.zero_points is not None:
            values = values - rows(self.zero_points).view(torch.uint8)[..., groups]
        return (values * rows(self.scales)[..., groups]).to(self._like.dtype)


@cache
def _quantized_class(kind: type) -> type:
    """A subclass keeps its `forward`, as Gemma's does, and finds ours through `super()`."""
    if kind is torch.nn.Embedding:
        return QuantizedEmbedding
    return type(f"Quantized{kind.__name__}", (kind, QuantizedEmbedding), {})


def give_codes(embedding: torch.nn.Embedding, name: str, table: QuantizedLinear) -> None:
    """Makes it a `QuantizedEmbedding` in place, with the arrays of a layer of the same shape."""
    weight = embedding.weight
    del embedding.weight
    kind: type = type(embedding)
    embedding.__class__ = _quantized_class(kind)
    embedding._name, embedding.format = name, table.format
    embedding.bits, embedding.group_size = table.bits, table.group_size
    device = "cpu" if weight.is_meta else weight.device
    arrays = table.weight, table.scales, table.zero_points
    with torch.inference_mode(False):
        for key, array in zip(embedding._array_names, arrays, strict=True):
            embedding.register_buffer(key, None if array is None else array.to(device))
        # It follows the model's casts, as the float table would.
        embedding.register_buffer("_like", weight.new_empty(0, device=device), persistent=False)
