"""How large a model, a plan or an input file may be. docs/limits.md lists the same figures."""

from __future__ import annotations

from ferrule.errors import ArgumentError
from ferrule.ir.types import MAX_ELEMENTS, MAX_RANK
from ferrule.runtime.abi import MAX_TENSORS

RANK = MAX_RANK
ELEMENTS = MAX_ELEMENTS
LAYERS = 100_000
LAYER_TENSORS = MAX_TENSORS
NETWORK_TENSORS = 4096
PROFILES = 64
FIELDS = 1024
NAME_CHARACTERS = 4096
TEXT_FIELD_CHARACTERS = 1 << 20
ARRAY_BYTES = 1 << 40
HEADER_BYTES = 100_000_000  # The safetensors format's own limit.
PROTOBUF_BYTES = (1 << 31) - 1  # Protocol Buffers' own limit.
IMAGE_PIXELS = 1 << 26
TEXT_FILE_BYTES = 1 << 28


def check(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ArgumentError(f"{what} is {count:,}, but the limit is {limit:,}")
