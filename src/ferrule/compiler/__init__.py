"""Turns the IR into native code: passes, the C++ printer, toolchains and the cache."""
