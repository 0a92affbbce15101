"""Lets a plugin file import the modules beside it, and no other folder's of the same names.

A folder's modules are imported into a package of their own. They and the plugin file run with an
`__import__` that looks there first, so an import inside a function finds the same module later on.
"""

from __future__ import annotations

import builtins
import importlib
import linecache
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from ferrule import sources
from ferrule.compiler import cache

_folders: dict[str, Neighbours] = {}  # By their packages' names.


def neighbours_in(folder: Path) -> Neighbours:
    """The same for each file of a folder, until something that they have read is edited."""
    package = (
        f"ferrule_modules_{cache.digest((str(folder), str(sources.edits_under(folder))))[:12]}"
    )
    if package not in _folders:
        _folders[package] = Neighbours(folder, package)
    return _folders[package]


class Neighbours:
    def __init__(self, folder: Path, package: str) -> None:
        self.folder, self.package = folder, package
        self.builtins = vars(builtins) | {"__import__": self._import}
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(
            import_module=self._import_module, __getattr__=lambda name: getattr(importlib, name)
        )
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [str(folder)]
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        top = name.partition(".")[0]
        # C code, such as pickle's, passes an empty list and then looks for the name in sys.modules.
        if level or fromlist == [] or not self._holds(top):
            module = builtins.__import__(name, globals, locals, fromlist, level)
            return self._importlib if module is importlib else module
        module = builtins.__import__(f"{self.package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.package}.{top}"]

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        is_ours = self._holds(name.partition(".")[0])
        return importlib.import_module(f"{self.package}.{name}" if is_ours else name, package)

    def _holds(self, name: str) -> bool:
        if f"{self.package}.{name}" in sys.modules:
            return True
        known = sys.modules.get(name)
        if not name or (known and (name == "ferrule" or name in sys.stdlib_module_names)):
            return False
        known_file = getattr(known, "__file__", None)
        for file in (self.folder / name / "__init__.py", self.folder / f"{name}.py"):
            if file.is_file():
                # One that the application has imported for itself is shared on purpose.
                return not known_file or os.path.realpath(known_file) != os.path.realpath(file)
        # As in Python, a folder with no __init__.py yields to any real module.
        if not any((self.folder / name).glob("**/*.py")):
            return False
        elsewhere = PathFinder.find_spec(name)
        return not (
            known_file or name in sys.stdlib_module_names or (elsewhere and elsewhere.origin)
        )


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """From the source, since a .pyc file misses an edit that keeps the size and the second."""
        linecache.checkcache(self.path)
        source = sources.read(Path(self.path), _folders[fullname.partition(".")[0]].folder)
        return compile(source, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = _folders[self.name.partition(".")[0]].builtins
        super().exec_module(module)


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None, /
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in _folders:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec
