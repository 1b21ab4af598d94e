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

from gymnasium import registry

from cleanrl_utils.harness.storage.data_files import copy_of, stored_versions
from cleanrl_utils.harness.storage.experiment import read_config
from cleanrl_utils.harness.system.modules import module_name
from cleanrl_utils.harness.system.reads import pinning

CURRENT_MODULES = "CLEANRL_CURRENT_MODULES"  # names those that a replay takes as they are now
STORED_RUN = "CLEANRL_STORED_RUN"  # names the folder whose code and files the processes of environments take
MAIN = b'''"""`python FOLDER` runs script.py with the harness and the modules that are stored beside it."""

from pathlib import Path

from cleanrl_utils.harness.storage.stored_code import run_script

run_script(Path(__file__).parent)
'''


def original_place(folder: Path, stored: Path, record: dict[str, Any]) -> str:
    """Stored code runs under the original's `__file__`, to find the data files beside that, or else their copies."""
    origin = record.get("origin", stored)
    return str(next((x for x in [Path(origin), copy_of(origin, folder)] if x.parent.is_dir()), stored))


class StoredLoader(SourceFileLoader):
    stored: Path

    def get_data(self, path: str) -> bytes:
        return super().get_data(str(self.stored) if path == self.path else path)

    def get_code(self, fullname: str | None) -> CodeType:
        return compile(self.stored.read_bytes(), self.stored, "exec", dont_inherit=True)


class StoredModules:
    """A finder for `sys.meta_path`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        config = read_config(folder)
        self.records = config["modules"]
        self.data_files = {} if os.getenv(CURRENT_MODULES) else stored_versions(folder, config)
        self.files = {module_name(file): file for file in self.records}
        self.modules_aside: dict[str, ModuleType] = {}  # the stored ones, or within `in_place` the program's
        self.tasks_aside: dict = {}  # Gymnasium's registry, likewise

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name in os.environ.get(CURRENT_MODULES, "").split():
            elsewhere = [place for place in path or sys.path if not Path(place).absolute().is_relative_to(self.folder)]
            for finder in sys.meta_path:
                if finder is not self and (current := finder.find_spec(name, elsewhere)) and current.origin:
                    return current
        if file := self.files.get(name):
            loader = StoredLoader(name, original_place(self.folder, self.folder / file, self.records[file]))
            loader.stored = self.folder / file
            folders = [str(loader.stored.parent), os.path.dirname(loader.path)] if loader.is_package(name) else None
            return spec_from_file_location(name, loader.path, loader=loader, submodule_search_locations=folders)
        if not any(other.startswith(f"{name}.") for other in self.files):
            return None
        spec = ModuleSpec(name, None)  # a folder without an `__init__.py`
        spec.submodule_search_locations = [os.path.join(place, name.rpartition(".")[2]) for place in path or sys.path]
        return spec

    def swap(self) -> None:
        """Exchange the modules and the tasks that are in place for those that are set aside."""
        tops = {name.partition(".")[0] for name in self.files}
        modules = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}
        tasks = dict(registry)
        sys.modules.update(self.modules_aside)
        registry.update(self.tasks_aside)
        self.modules_aside = modules
        self.tasks_aside = tasks

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Only within this are they importable, since the program may have others of their names."""
        if self in sys.meta_path:
            yield
            return
        self.swap()
        sys.meta_path.insert(0, self)
        os.environ[STORED_RUN] = str(self.folder)
        try:
            with pinning(self.data_files):
                yield
        finally:
            os.environ.pop(STORED_RUN, None)
            sys.meta_path.remove(self)
            self.swap()


def execute(module: ModuleType, source: bytes, path: Path, record: dict[str, Any]) -> None:
    """A stored script, in its original package. No bytecode is left behind."""
    vars(module).update(__file__=original_place(path.parent, path, record), __package__=record.get("package", ""))
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))


def run_script(folder: Path) -> None:
    path = folder.absolute() / "script.py"
    sys.argv[0] = str(path)
    sys.modules["__main__"] = ModuleType("__main__")
    execute(sys.modules["__main__"], path.read_bytes(), path, read_config(folder)["script"])
