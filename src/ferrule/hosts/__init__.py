"""Adapters that present plugins to other frameworks. Each imports its framework only on use."""
