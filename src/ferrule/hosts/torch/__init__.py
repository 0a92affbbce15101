"""Plugins as PyTorch operators: from Python, which `ferrule.torch` offers, or from a library."""

from ferrule.hosts.torch.exporting import export

__all__ = ["export"]
