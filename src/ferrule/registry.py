"""The plugins that are registered, by a class or by `ferrule.load`."""

from ferrule.plugins.calling.registry import creators, find

__all__ = ["creators", "find"]
