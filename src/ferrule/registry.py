"""The plugins that are built in, and those that a class or `ferrule.load` has registered."""

from __future__ import annotations

from ferrule.plugins.calling import registry
from ferrule.plugins.calling.library import Creator

__all__ = ["creators", "find"]


def creators() -> tuple[Creator, ...]:
    """All that are registered, the built-in ones included."""
    _register_built_ins()
    return registry.creators()


def find(name: str, version: str = "1", namespace: str | None = None) -> Creator:
    """The creator with this name and version. The namespace is needed if several have one."""
    if creator := registry.exact(name, version, namespace):
        return creator
    _register_built_ins()
    return registry.find(name, version, namespace)


def _register_built_ins() -> None:
    # Not at the top: a program that runs only its own plugins need not wait for this import.
    import ferrule.ops  # noqa: F401
