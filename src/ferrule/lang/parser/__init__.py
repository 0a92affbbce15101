"""An interpreter of Python's syntax tree that emits IR."""
