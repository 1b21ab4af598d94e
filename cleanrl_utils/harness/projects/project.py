"""The user's code behind a run: the script, and the modules that it and its environment import."""

import linecache
import os
import sys
from collections.abc import Iterable
from functools import cached_property
from importlib.metadata import distributions, packages_distributions
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from cleanrl_utils.harness.projects.imports import (
    Module,
    find_spec,
    imported_names,
    is_own_file,
    loaded_modules,
    reachable_modules,
)
from cleanrl_utils.harness.projects.source import cell_as_script, has_code

NOTEBOOK = Path("notebook")
PACKAGES = "jax flax optax envpool gymnasium ale-py pettingzoo numpy gymnax craftax brax playground jaxmarl".split()


class ScriptFile(NamedTuple):
    path: Path
    source: bytes
    package: str = ""  # what its relative imports start from
    is_command: bool = False  # The process is this run's alone, so all of the user's code in it is the run's.

    @property
    def name(self) -> str:
        return self.path.parent.name if self.path.stem == "__main__" else self.path.stem


def read_script(frame: FrameType) -> ScriptFile:
    """The one that this frame runs in."""
    loaded_modules()  # This reads them too, before they can be edited.
    file = frame.f_code.co_filename
    if not os.path.isfile(file):  # A notebook keeps the text of its cells where tracebacks find it.
        return ScriptFile(NOTEBOOK, cell_as_script(linecache.getlines(file)))
    return ScriptFile(Path(file).absolute(), Path(file).read_bytes(), frame.f_globals.get("__package__") or "")


def callers(frame: FrameType | None) -> Iterable[FrameType]:
    """Those that led to this frame, the nearest first."""
    while frame and (frame := frame.f_back):
        yield frame


def command_script(frame: FrameType | None, fallback: ScriptFile) -> ScriptFile:
    """The file that Python was asked to run, unless a library such as a test runner lies between that and `frame`."""
    for caller in callers(frame):
        file = caller.f_code.co_filename
        if caller.f_globals.get("__name__") == "__main__" and os.path.isfile(file):
            script = fallback if fallback.path == Path(file).absolute() else read_script(caller)
            return script._replace(is_command=True)
        if not (os.path.isfile(file) and is_own_file(file)):
            break
    return fallback


def training_script(frame: FrameType | None, declared: ScriptFile) -> ScriptFile:
    """Where a program calls `train` itself, the script is the file of that function, which has called `frame`."""
    caller = next(iter(callers(frame)))
    file = Path(caller.f_code.co_filename).absolute()
    is_settled = declared.is_command or declared.path in (NOTEBOOK, file)
    return declared if is_settled else read_script(caller)


def modules_named_by(args: Any) -> list[str]:
    """As in my_module:MyEnv-v0 and my_module:wrap."""
    return [args.env_id.rpartition(":")[0], *(name.partition(":")[0] for name in getattr(args, "env_wrappers", ()))]


class Project:
    def __init__(self, script: ScriptFile, args: Any) -> None:
        self.script = script
        self.imports = imported_names(script.source, script.package)
        self.env_names = modules_named_by(args)
        self.env_modules: list[Module] = []  # which another process may have imported
        self.dataset: dict[str, Any] | None = None  # the `hash` and the `environment` of one that it learns from
        loaded_modules()

    def modules(self) -> dict[str, Module]:
        """By their paths in a run folder. A name that is worked out as the program runs shows once it is imported."""
        loaded = loaded_modules() if self.script.is_command else []
        found = reachable_modules([*self.imports, *self.env_names], known=loaded + self.env_modules)
        return {module.stored_as: module for module in found} if any(has_code(m.source) for m in found) else {}

    def script_files(self) -> set[str]:
        """Of the modules that the script's import statements lead to."""
        return {module.stored_as for module in reachable_modules(self.imports) if has_code(module.source)}

    def environment_files(self) -> set[str]:
        """Of the modules that only the environment and its wrappers need."""
        found = reachable_modules(self.env_names, known=self.env_modules)
        return {module.stored_as for module in found} - self.script_files()

    @cached_property
    def versions(self) -> dict[str, str]:
        """Of the usual libraries, and of those that the user's code imports."""
        names = [*self.imports, *self.env_names]
        for module in self.modules().values():
            names += imported_names(module.source, module.package)
        tops = {name.partition(".")[0] for name in names} - {"", "cleanrl", "cleanrl_utils", *sys.stdlib_module_names}
        libraries = {top for top in tops if is_library(top)}
        unknown = {top for top in libraries if not any(distributions(name=top))}
        providers = packages_distributions() if unknown else {}  # which is slow
        packages = PACKAGES + sorted(name for top in libraries for name in providers.get(top, [top]))
        return {name: found.version for name in packages for found in list(distributions(name=name))[:1]}


def is_library(name: str) -> bool:
    origin = getattr(find_spec(name, ()), "origin", None)
    return bool(origin) and not is_own_file(str(origin))
