"""Keeps the modules that a user's file imports from beside it apart from every other file's.

Python imports a module once, by its name alone. So two plug-ins with a `helper.py` each would get the same one, and an
edit to it would go unseen until the next process.
"""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any


class _SourceOnlyLoader(SourceFileLoader):
    """Ignores cached bytecode, which misses an edit that keeps the file's size and falls in the same second."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class HelperModules:
    """One file's helpers: the modules in its folder, and in any folder that it adds to `sys.path`."""

    def __init__(self, folder: Path) -> None:
        self._folders = [str(folder)]
        self._outer_path: list[str] = []
        self._names: set[str] = set()
        self._modules: dict[str, ModuleType] = {}
        self._beside = {path.stem for path in folder.glob("*.py")}
        self._beside |= {path.parent.name for path in folder.glob("*/__init__.py")}
        PathFinder.invalidate_caches()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes `import` give this file's helpers, and removes them from the process afterwards."""
        hidden = {name: sys.modules.pop(name) for name in self._clashing_names()}
        sys.modules.update(self._modules)
        self._outer_path = sys.path[:]
        sys.path[:0] = self._folders
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self._folders, sys.path[:] = self._own_folders(), self._outer_path
            self._modules = {name: sys.modules.pop(name) for name in self._names if name in sys.modules}
            sys.modules.update(hidden)

    def lent_to(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function so that these helpers are in use whenever it runs, since it may import one only then."""

        @functools.wraps(function)
        def called(*args: Any, **kwargs: Any) -> Any:
            with self.in_use():
                result = function(*args, **kwargs)
            return self._steps_of(result) if inspect.isgenerator(result) else result

        return called

    def _steps_of(self, generator: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self.in_use():
                items = list(itertools.islice(generator, 1))
            if not items:
                return
            yield from items

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Python's hook for imports. None leaves a module that is no helper to the usual search."""
        package = name.partition(".")[0]
        if package in sys.stdlib_module_names or (path is not None and package not in self._names):
            return None
        spec = PathFinder.find_spec(name, path)
        own = PathFinder.find_spec(name, path or self._own_folders())
        if spec is None or own is None or spec.origin != own.origin:
            return None
        self._names.add(name)
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _SourceOnlyLoader(name, spec.loader.path)
        return spec

    def _own_folders(self) -> list[str]:
        return list(dict.fromkeys([*self._folders, *(entry for entry in sys.path if entry not in self._outer_path)]))

    def _clashing_names(self) -> list[str]:
        """The modules that the process has imported already under the name of a helper."""
        packages = {name for name in self._beside | self._names if name in sys.modules and not _is_library(name)}
        return [name for name in list(sys.modules) if name.partition(".")[0] in packages] if packages else []


def _is_library(name: str) -> bool:
    """Whether a module is installed or built in. Those are never replaced by a file beside a plug-in."""
    file = getattr(sys.modules[name], "__file__", None) or ""
    return is_installed(file) or name in sys.stdlib_module_names or name in ("xorjax", "__main__")


def is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
