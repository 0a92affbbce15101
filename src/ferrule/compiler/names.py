"""Users' names and text, made safe for C++."""

from __future__ import annotations

import re
from functools import lru_cache

from ferrule.ir.types import ELEMENTS

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
    char32_t class compl concept const const_cast consteval constexpr constinit continue co_await
    co_return co_yield decltype default delete do double dynamic_cast else enum explicit export
    extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires return
    short signed sizeof static static_assert static_cast struct switch template this thread_local
    throw true try typedef typeid typename typeof union unsigned using virtual void volatile
    wchar_t while xor xor_eq
"""
_OURS = """
    fr frame thread faults fault_table kernel_table run workspace_scope threadIdx blockIdx blockDim
    gridDim warpSize printf memcpy assert offsetof linux unix va_start va_end va_arg va_copy
"""
_RESERVED = frozenset((*_KEYWORDS.split(), *_OURS.split(), *ELEMENTS))
# Type names, and what may be a macro of the compiler or of a system header.
_RISKY = re.compile(r".*_t|(u?int|b?float|bool)\w*x\d+|[A-Z][A-Z0-9]*_\w*|[A-Z]{3,}|cuda[A-Z]\w*")


class Names:
    """Hands out identifiers that are legal, distinct and close to what the user wrote."""

    def __init__(self, outer: Names | None = None) -> None:
        self._taken: set[str] = set(outer._taken if outer else _RESERVED)
        self._repeats: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        stem = _legal(wanted)
        name = stem
        while name in self._taken:
            self._repeats[stem] = self._repeats.get(stem, 0) + 1
            name = f"{stem}_{self._repeats[stem]}"
        self._taken.add(name)
        return name


@lru_cache(maxsize=4096)
def _legal(wanted: str) -> str:
    stem = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_")
    if not stem[:1].isalpha():
        stem = f"v{stem}"
    return f"{stem}_v" if _RISKY.fullmatch(stem) and not stem.endswith("_kernel") else stem


def string_literal(text: str) -> str:
    """A C++ literal that holds exactly `text`, in UTF-8."""
    escapes = {ord('"'): '\\"', ord("\\"): "\\\\", ord("\n"): "\\n", ord("?"): "\\?"}
    characters = (
        escapes.get(byte) or (chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}")
        for byte in text.encode(errors="replace")
    )
    return f'"{"".join(characters)}"'


@lru_cache(maxsize=4096)
def line_directive(line: int, file: str) -> str:
    """NVRTC copies the file's name into PTX unescaped, where only plain ASCII is safe."""
    plain = re.sub(r'[^ -~]|["\\]', "_", file)
    return f"#line {max(line, 1)} {string_literal(plain)}"
