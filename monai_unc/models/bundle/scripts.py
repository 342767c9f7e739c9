"""Keeping a bundle's own Python modules apart from those of any other. Nearly all call theirs ``scripts``."""

import importlib
import pkgutil
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

#: Held by the one thread that is opening a bundle or running the modules of one.
TURN = threading.RLock()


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
        with TURN:
            others, path, no_bytecode = self._take(), Counter(sys.path), sys.dont_write_bytecode
            sys.modules.update(self.modules)
            sys.path.insert(0, str(self._folder))
            sys.dont_write_bytecode = True
            importlib.invalidate_caches()
            try:
                yield
            finally:
                self.modules = self._take()
                sys.modules.update(others)
                sys.dont_write_bytecode = no_bytecode
                for entry in (Counter(sys.path) - path).elements():
                    if self._is_the_bundles(entry):
                        sys.path.remove(entry)

    def _is_the_bundles(self, entry: str) -> bool:
        """Whether a new entry of ``sys.path`` is one that bundles add, and not another thread's."""
        folder = Path(entry).resolve()
        return folder.is_relative_to(self._folder.resolve()) or folder == Path.cwd()
