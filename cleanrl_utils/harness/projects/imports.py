"""Finding the user's own modules: those that no installer put in place. Nothing here imports one."""

import ast
import os
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

NOT_THE_USERS = ("cleanrl_utils", "__main__", "__mp_main__", "sitecustomize", "usercustomize")
STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
MODULE_NAME = re.compile(r"[\w-]+(\.[\w-]+)*")
FIRST_SEEN: dict[str, tuple[ModuleSpec, "Module"]] = {}  # of each loaded module, whose file may be edited later


class Module(NamedTuple):
    name: str
    path: Path
    source: bytes

    @property
    def is_package(self) -> bool:
        return self.path.name == "__init__.py"

    @property
    def package(self) -> str:
        """What its relative imports start from."""
        return self.name if self.is_package else self.name.rpartition(".")[0]

    @property
    def stored_as(self) -> str:
        """Its path in a run folder."""
        return self.name.replace(".", "/") + ("/__init__.py" if self.is_package else ".py")


def module_name(stored_as: str) -> str:
    return stored_as.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


@cache
def installed_in(folder: Path) -> frozenset[str]:
    """The files and packages that an installer has put into this folder, as `pip install --target` does."""
    lines = [line for record in folder.glob("*.dist-info/RECORD") for line in record.read_text("utf-8").splitlines()]
    return frozenset(line.partition(",")[0].partition("/")[0] for line in lines)


@cache
def is_own_file(file: str) -> bool:
    if file.startswith(STANDARD_LIBRARY) or {"site-packages", "dist-packages"} & set(file.split(os.sep)):
        return False
    path = Path(file).absolute()
    return not any(part.name in installed_in(part.parent) for part in [path, *path.parents])


def is_own(name: str, spec: ModuleSpec | None) -> bool:
    """Our scripts count, however they were installed, since they are the method."""
    top = name.partition(".")[0]
    if top in NOT_THE_USERS or not isinstance(spec, ModuleSpec) or not (spec.origin or "").endswith(".py"):
        return False
    return top == "cleanrl" or is_own_file(str(spec.origin))


def spec_of(module: Any) -> Any:
    try:
        return object.__getattribute__(module, "__spec__")  # `getattr` would load a lazy module.
    except AttributeError:
        return None


def find_spec(name: str, roots: Sequence[str]) -> ModuleSpec | None:
    """Where `import name` would lead, with `roots` before `sys.path`."""
    if name in sys.modules:
        return spec_of(sys.modules[name])
    parent, _, last = name.rpartition(".")
    folders: Any = [*roots, *sys.path]
    if parent:
        folders = list(getattr(find_spec(parent, roots), "submodule_search_locations", None) or [])
    if not (last and folders):
        return None
    # Given the full name of a folder without an `__init__.py`, Python's own finder needs its parent to be loaded.
    specs = (finder.find_spec(last if finder is PathFinder else name, folders) for finder in sys.meta_path)
    return next(filter(None, specs), None)


def own_module(name: str, roots: Sequence[str] = ()) -> Module | None:
    return read_module(name, find_spec(name, roots))


def read_module(name: str, spec: Any) -> Module | None:
    if not is_own(name, spec):
        return None
    if name in FIRST_SEEN and FIRST_SEEN[name][0] is spec:
        return FIRST_SEEN[name][1]
    try:
        module = Module(name, Path(os.path.abspath(spec.origin)), spec.loader.get_data(spec.origin))
    except (OSError, AttributeError):  # It has been deleted, or was never a file.
        return None
    FIRST_SEEN[name] = spec, module
    return module


def loaded_modules() -> list[Module]:
    """The user's own in this process, each with its text as it was when this was first asked."""
    modules = list(sys.modules.values())
    own = [module for module in modules if is_own(getattr(spec_of(module), "name", ""), spec_of(module))]
    # One that was loaded by its path is not in `sys.modules`, but is found among the variables of those that are.
    variables = [x for module in [sys.modules["__main__"], *own] for x in list(vars(module).values())]
    specs = {spec.name: spec for x in own + variables if issubclass(type(x), ModuleType) and (spec := spec_of(x))}
    found = [read_module(name, spec) for name, spec in specs.items() if MODULE_NAME.fullmatch(name)]
    return list(filter(None, found))


@cache
def imported_names(source: bytes, package: str) -> tuple[str, ...]:
    """What this code may import, in its functions too. For `from a import b`, that is `a` and `a.b`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return ()
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = package.rsplit(".", node.level - 1)[0] if node.level else ""
            base = ".".join(filter(None, [start, node.module]))
            names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return tuple(names)


def reachable_modules(names: Iterable[str], roots: Sequence[str] = (), known: Iterable[Module] = ()) -> list[Module]:
    """The user's own among these, their packages, and all of the user's that they may import in turn."""
    given = {module.name: module for module in known}
    found: dict[str, Module | None] = {}
    queue = [*names, *given]
    while queue:
        name = queue.pop()
        if name and name not in found:
            module = found[name] = given.get(name) or own_module(name, roots)
            queue.append(name.rpartition(".")[0])
            queue += imported_names(module.source, module.package) if module else ()
    return [module for _, module in sorted(found.items()) if module]
