"""Kernels that were written in other languages, launched from a plugin as they are."""

from __future__ import annotations

from ferrule.lang.core import extensions


def _triton_stand_in(value: object) -> object:
    # Triton is optional, and by now the user's own file has imported it.
    from ferrule.foreign.triton.kernels import stand_in

    return stand_in(value)


extensions.stand_ins["triton"] = _triton_stand_in
