"""The user's own modules: those that no installer put in place. Finding one does not import it."""

import ast
import os
import pkgutil
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

NOT_THE_USERS = ("cleanrl_utils", "__main__", "__mp_main__", "sitecustomize", "usercustomize")
STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
FIRST_SEEN: dict[str, tuple[ModuleSpec, "Module"]] = {}  # of each loaded module, whose file may be edited later


class Module(NamedTuple):
    name: str
    path: Path
    source: bytes

    @property
    def stored_as(self) -> str:
        """Its path in a run folder."""
        return self.name.replace(".", "/") + ("/__init__.py" if self.path.stem == "__init__" else ".py")

    @property
    def imports(self) -> list[str]:
        return imported_names(self.source, module_name(os.path.dirname(self.stored_as)))


def module_name(stored_as: str) -> str:
    return stored_as.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


@cache
def installed_in(folder: Path) -> set[str]:
    """The files and packages that an installer has put into this folder, as `pip install --target` does."""
    records = "\n".join(record.read_text("utf-8") for record in folder.glob("*.dist-info/RECORD"))
    return set(re.findall("^[^,/\n]+", records, re.MULTILINE))


@cache
def is_own_file(file: str) -> bool:
    if file.startswith(STANDARD_LIBRARY) or {"site-packages", "dist-packages"} & set(file.split(os.sep)):
        return False
    path = Path(file).absolute()
    return not any(part.name in installed_in(part.parent) for part in [path, *path.parents])


def spec_of(module: Any) -> Any:
    with suppress(AttributeError):
        return object.__getattribute__(module, "__spec__")  # `getattr` would load a lazy module.


def find_spec(name: str, roots: Sequence[str] = ()) -> ModuleSpec | None:
    """Where `import name` would lead, with `roots` before `sys.path`."""
    if name in sys.modules:
        return spec_of(sys.modules[name])
    parent, _, last = name.rpartition(".")
    folders: Any = [*map(os.path.abspath, roots), *sys.path]  # Python would remember which folder "." was.
    if parent:
        folders = list(getattr(find_spec(parent, roots), "submodule_search_locations", None) or [])
    # Given the full name of a folder without an `__init__.py`, Python's own finder needs its parent to be loaded.
    specs = (finder.find_spec(last if finder is PathFinder else name, folders) for finder in sys.meta_path)
    return next(filter(None, specs), None) if last and folders else None


def own_module(name: str, roots: Sequence[str] = ()) -> Module | None:
    return read_module(name, find_spec(name, roots))


def read_module(name: str, spec: Any) -> Module | None:
    """If it is the user's own. Our scripts count, however they were installed, since they are the method."""
    top = name.partition(".")[0]
    if top in NOT_THE_USERS or not isinstance(spec, ModuleSpec) or not str(spec.origin).endswith(".py"):
        return None
    if top != "cleanrl" and not is_own_file(spec.origin):
        return None
    if name not in FIRST_SEEN or FIRST_SEEN[name][0] is not spec:
        try:
            source = spec.loader.get_data(spec.origin)  # type: ignore[union-attr]
        except (OSError, AttributeError):  # It has been deleted, or was never a file.
            return None
        FIRST_SEEN[name] = spec, Module(name, Path(os.path.abspath(str(spec.origin))), source)
    return FIRST_SEEN[name][1]


def loaded_modules() -> list[Module]:
    """The user's own in this process, each with its text as it was when this was first asked."""

    def read(module: Any) -> Module | None:
        spec = issubclass(type(module), ModuleType) and spec_of(module)
        return read_module(spec.name, spec) if spec and re.fullmatch(r"[\w-]+(\.[\w-]+)*", spec.name) else None

    own = list(filter(read, list(sys.modules.values())))
    # One that was loaded by its path is not in `sys.modules`, but is found among the variables of those that are.
    variables = [x for module in [sys.modules["__main__"], *own] for x in list(vars(module).values())]
    return list(filter(None, map(read, own + variables)))


def parse(source: bytes | str) -> ast.Module | None:
    """None for what is not Python. Its warnings have been shown already, or will be."""
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return ast.parse(source)
    return None


@cache
def imported_names(source: bytes | str, package: str) -> list[str]:
    """What this code may import, in its functions too. For `from a import b`, that is `a` and `a.b`."""
    names = []
    for node in ast.walk(parse(source) or ast.Pass()):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = package.rsplit(".", node.level - 1)[0] if node.level else ""
            base = f"{start}.{node.module or ''}".strip(".")
            names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return names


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
            queue += module.imports if module else ()
    return [module for _, module in sorted(found.items()) if module]


def resolve(name: str) -> Any:
    """What my_module:wrap names. The module may be in the current folder."""
    sys.path.insert(0, "")
    return pkgutil.resolve_name(name)


def is_users_own(name: str, outside: Path | None = None) -> bool:
    """Whether my_module:wrap, my_module.wrap or my_module:MyEnv-v0 is in the user's files, outside this folder.

    A run's flags and a data set may come from anyone, and what they name is called with any arguments.
    """

    def is_own(module: Any) -> bool:
        found = own_module(str(module), roots=[""])
        return bool(found and not (outside and found.path.resolve().is_relative_to(outside.resolve())))

    if not is_own(name.partition(":")[0] if ":" in name else name.rpartition(".")[0]):
        return False
    with suppress(ImportError, AttributeError, ValueError):  # It is an id that the module registers.
        found = resolve(name)
        # The module may have imported it from a library. An object without a name, such as a partial, was made there.
        return not hasattr(found, "__name__") or is_own(getattr(found, "__module__", None))
    return True
