"""Running a run's own script and modules, whatever has become of the files that they were copied from."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from cleanrl_utils.harness.projects.imports import module_name
from cleanrl_utils.harness.storage.config import read_config, stored_modules

CURRENT_MODULES = "CLEANRL_CURRENT_MODULES"  # names those that a replay takes as they are now
MAIN = b'''"""`python FOLDER` runs script.py with the harness and the modules that are stored beside it."""

from pathlib import Path

from cleanrl_utils.harness.projects.stored_code import run_script

run_script(Path(__file__).parent)
'''


class StoredLoader(SourceFileLoader):
    """The stored code, under the original's `__file__`. So a module still finds the data files that lie beside that."""

    def __init__(self, name: str, origin: Path, stored: Path) -> None:
        super().__init__(name, str(origin))
        self.stored = stored

    def get_data(self, path: str) -> bytes:
        return self.stored.read_bytes() if path == self.path else super().get_data(path)

    def get_code(self, fullname: str | None) -> CodeType:
        return compile(self.stored.read_bytes(), self.stored, "exec", dont_inherit=True)


class StoredModules:
    """A finder for `sys.meta_path`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.records = stored_modules(read_config(folder))
        self.files = {module_name(file): file for file in self.records}
        self.packages = {name[:end] for name in self.files for end in range(len(name)) if name[end] == "."}
        self.loaded: dict[str, ModuleType] = {}  # between uses of `in_place`

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name in os.environ.get(CURRENT_MODULES, "").split():
            elsewhere = [place for place in path or sys.path if not Path(place).absolute().is_relative_to(self.folder)]
            specs = [finder.find_spec(name, elsewhere) for finder in sys.meta_path if finder is not self]
            if current := [spec for spec in specs if spec and spec.origin]:
                return current[0]
        if name in self.files:
            return self.stored_spec(name, self.files[name])
        if name not in self.packages:
            return None
        spec = ModuleSpec(name, None, is_package=True)  # a folder without an `__init__.py`
        spec.submodule_search_locations = [os.path.join(place, name.rpartition(".")[2]) for place in path or sys.path]
        return spec

    def stored_spec(self, name: str, file: str) -> ModuleSpec | None:
        stored = self.folder / file
        origin = Path(self.records[file].get("origin", stored))
        origin = origin if origin.parent.is_dir() else stored
        folders = [str(stored.parent), str(origin.parent)] if stored.name == "__init__.py" else None
        loader = StoredLoader(name, origin, stored)
        return spec_from_file_location(name, origin, loader=loader, submodule_search_locations=folders)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Only within this are they importable, since the program may have others of their names."""
        tops = {name.partition(".")[0] for name in self.files}

        def take_out() -> dict[str, ModuleType]:
            return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}

        if self in sys.meta_path:
            yield
            return
        others = take_out()
        sys.modules.update(self.loaded)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self.loaded = take_out()
            sys.modules.update(others)


def script_variables(path: Path, record: dict[str, Any]) -> dict[str, str]:
    """Its original package, and its original place, where it may look for data files."""
    origin = Path(record.get("origin", path))
    return {"__file__": str(origin if origin.parent.is_dir() else path), "__package__": record.get("package", "")}


def run_script(folder: Path) -> None:
    path = folder.absolute() / "script.py"
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(script_variables(path, read_config(folder).get("script", {})))
    sys.argv[0] = str(path)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
