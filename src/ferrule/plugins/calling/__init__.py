"""Creators and plugins as Python objects, the registry, and what hosts may use of them."""
