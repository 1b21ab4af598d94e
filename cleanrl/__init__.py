"""Reinforcement-learning scripts in JAX, one algorithm a file."""

import importlib
import sys
from types import ModuleType
from typing import Any


class Scripts(ModuleType):
    """This package. Python sets a script as its attribute once it is imported, and it then gets its released names."""

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, ModuleType):
            importlib.import_module("cleanrl_utils.released.scripts").restore_names(value)
        super().__setattr__(name, value)


sys.modules[__name__].__class__ = Scripts
