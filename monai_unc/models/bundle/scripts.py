"""Keeping a bundle's own Python modules apart from those of any other. Nearly all call theirs ``scripts``."""

import importlib
import pkgutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

_IMPORTS = threading.RLock()


class Scripts:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.modules: dict[str, ModuleType] = {}
        names = {each.name for each in pkgutil.iter_modules([str(folder)])}
        self._names = (names | {"scripts"} if (folder / "scripts").is_dir() else names) - sys.stdlib_module_names

    def _take(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in self._names}

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Inside, their names mean this bundle's modules. Afterwards ``sys.path`` and those names are as before."""
        with _IMPORTS:
            others, path, no_bytecode = self._take(), list(sys.path), sys.dont_write_bytecode
            sys.modules.update(self.modules)
            sys.path.insert(0, str(self._folder))
            sys.dont_write_bytecode = True
            importlib.invalidate_caches()
            try:
                yield
            finally:
                self.modules = self._take()
                sys.modules.update(others)
                sys.path[:], sys.dont_write_bytecode = path, no_bytecode
