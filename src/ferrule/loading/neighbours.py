"""Lets a plugin file import the modules beside it, and no other folder's of the same names.

A folder's modules are imported into a package of their own. They and the plugin file run with an
`__import__` that looks there first, so an import inside a function finds the same module later on.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib
import linecache
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from ferrule import sources
from ferrule.compiler import cache

_folders: dict[str, Neighbours] = {}  # By their packages' names.
# For a folder of plugin files, the folders that those have put on `sys.path`.
_added_paths: dict[Path, dict[Path, None]] = {}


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
        self._path_before: list[str] | None = None  # While a plugin file runs.
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(
            import_module=self._import_module, __getattr__=lambda name: getattr(importlib, name)
        )
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [str(folder)]
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around the run of a plugin file."""
        sys.path.insert(0, str(self.folder))  # For other libraries that import its neighbours.
        outer, self._path_before = self._path_before, list(sys.path)
        try:
            yield
        finally:
            self._note_added_paths()
            self._path_before = outer
            sys.path.remove(str(self.folder))

    def _note_added_paths(self) -> None:
        if self._path_before is not None:
            added = (Path(x).resolve() for x in sys.path if x not in self._path_before)
            _added_paths.setdefault(self.folder, {}).update(dict.fromkeys(added))

    def _package_of(self, name: str) -> str | None:
        """The package to import a top-level module into, unless Python's own import is right."""
        if self._holds(name):
            return self.package
        self._note_added_paths()
        own = _added_paths.get(self.folder, {})
        if not own or not (home := _home(PathFinder.find_spec(name, list(map(str, own))))):
            return None
        # Python would give the module that it has already, or else the first on its path.
        usual = _home(
            getattr(sys.modules.get(name), "__spec__", None) or PathFinder.find_spec(name)
        )
        is_anothers = usual not in own and any(usual in paths for paths in _added_paths.values())
        return neighbours_in(home).package if is_anothers else None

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
        if level or fromlist == [] or not (package := self._package_of(top)):
            module = builtins.__import__(name, globals, locals, fromlist, level)
            return self._importlib if module is importlib else module
        module = builtins.__import__(f"{package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{package}.{top}"]

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        ours = self._package_of(name.partition(".")[0])
        return importlib.import_module(f"{ours}.{name}" if ours else name, package)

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


def _home(spec: ModuleSpec | None) -> Path | None:
    """The entry of `sys.path` under which a top-level module was found."""
    if spec is None or not spec.has_location or not spec.origin:
        return None
    return Path(spec.origin).parents[bool(spec.submodule_search_locations)].resolve()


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
