"""The user's code behind a run: the script, and the modules that it and its environment import."""

import os
import sys
from functools import cached_property
from importlib.metadata import distributions, packages_distributions
from pathlib import Path
from types import FrameType
from typing import Any

from cleanrl_utils.harness.storage.source import ScriptFile, has_code, read_script
from cleanrl_utils.harness.system.modules import (
    Module,
    find_spec,
    imported_names,
    is_own_file,
    loaded_modules,
    reachable_modules,
)

PACKAGES = "jax flax optax envpool gymnasium ale-py pettingzoo numpy gymnax craftax brax playground jaxmarl".split()


def command_script(caller: FrameType | None, declared: ScriptFile) -> ScriptFile:
    """The file that Python was asked to run, unless a library such as a test runner lies between that and `caller`."""
    while caller and os.path.isfile(file := caller.f_code.co_filename):
        if caller.f_globals.get("__name__") == "__main__":
            return (declared if declared.path == Path(file).absolute() else read_script(caller))._replace(
                is_command=True
            )
        caller = caller.f_back if is_own_file(file) else None
    return declared


class Project:
    """`env_modules` are those of a Python environment, which another process may have imported."""

    def __init__(self, script: ScriptFile, args: Any, env_modules: list[Module]) -> None:
        self.script = script
        self.env_modules = env_modules
        self.imports = imported_names(script.source, script.package)
        named = [args.env_id, *getattr(args, "env_wrappers", ())]  # as in my_module:MyEnv-v0
        self.env_names = [name.partition(":")[0] for name in named if ":" in name]
        self.script_files = {module.stored_as for module in reachable_modules(self.imports) if has_code(module.source)}
        self.env_files = {module.stored_as for module in reachable_modules(self.env_names, known=env_modules)}
        self.find_modules()

    def find_modules(self) -> None:
        """By their paths in a run folder. A name that is worked out as the program runs shows once it is imported."""
        loaded = loaded_modules() if self.script.is_command else []
        found = reachable_modules(self.imports + self.env_names, known=loaded + self.env_modules)
        self.modules = {x.stored_as: x for x in found} if any(has_code(x.source) for x in found) else {}

    @cached_property
    def versions(self) -> dict[str, str]:
        """Of the usual libraries, and of those that the user's code imports."""
        names = self.imports + self.env_names + [name for module in self.modules.values() for name in module.imports]
        tops = {name.partition(".")[0] for name in names} - {"cleanrl", "cleanrl_utils", *sys.stdlib_module_names}
        libraries = {top for top in tops if not is_own_file(getattr(find_spec(top), "origin", None) or "")}
        is_plain = all(any(distributions(name=top)) for top in libraries)
        providers = {} if is_plain else packages_distributions()  # which is slow
        packages = PACKAGES + sorted(name for top in libraries for name in providers.get(top, [top]))
        return {name: found.version for name in packages for found in list(distributions(name=name))[:1]}
