"""Putting off the imports that a library makes at once, though only a few of its functions need them."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any


class LateModule(ModuleType):
    """Imports the real module when one of its names is first used. Python's `LazyLoader` would at the `import`."""

    def __getattr__(self, name: str) -> Any:
        self.withdraw()
        return getattr(importlib.import_module(self.__name__), name)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


@contextmanager
def importing_late(*names: str) -> Iterator[None]:
    """Within this, `import name` gives a `LateModule`. Code that imports it afterwards gets the real one."""
    late = {name: LateModule(name) for name in names if name not in sys.modules}
    sys.modules.update(late)
    try:
        yield
    finally:
        for module in late.values():
            module.withdraw()
