"""The code that a run stores: the harness, and its script, which is known by a hash that ignores comments."""

import ast
import hashlib
import json
import linecache
import os
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from cleanrl_utils.harness.system.modules import loaded_modules, parse

NOTEBOOK = Path("notebook")
NO_SOURCE = b'raise SystemExit("error: the code of this run was in no file, and could not be stored")\n'
ENDING = '\n\n\nif __name__ == "__main__":\n    main(Args, train)\n'


def python_files(folder: Path) -> dict[str, bytes]:
    """Those in its subfolders too, by their paths within it."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(folder.rglob("*.py"))}


# Read on import, in case of an upgrade during the run.
HARNESS_FILES = python_files(Path(__file__).parents[1])
PACKAGE_INIT = (Path(__file__).parents[2] / "__init__.py").read_bytes()


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:8]


@lru_cache  # Hundreds of runs store the same script, and parsing it is slow.
def code_hash(source: bytes) -> str:
    """Eight hexadecimal digits. What is not Python is named by its text, whatever its line endings."""
    tree = parse(source)
    code = ascii(outline(tree)).encode() if tree else b"\n".join(source.splitlines())
    return hashlib.sha256(code).hexdigest()[:8]


def has_code(source: bytes) -> bool:
    return code_hash(source) != code_hash(b"")


def outline(node: Any) -> Any:
    """A syntax tree as plain lists. Unlike `ast.dump`, it is the same in every version of Python."""
    if isinstance(node, list):
        return [outline(item) for item in node if not is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.Constant):
        return ["Constant", node.value]
    if isinstance(node, ast.JoinedStr):  # Some versions put empty strings between the parts of an f-string.
        return ["JoinedStr", [part for part in outline(node.values) if part != ["Constant", ""]]]
    fields = [[name, outline(value)] for name, value in ast.iter_fields(node)]
    return [type(node).__name__, [field for field in fields if field[1] not in (None, [])]]


def is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


class ScriptFile(NamedTuple):
    path: Path
    source: bytes
    package: str = ""  # what its relative imports start from
    is_command: bool = False  # The process is this run's alone, so all of the user's code in it is the run's.

    def is_in(self, folder: Path) -> bool:
        """Who runs a folder's own script trusts that folder."""
        return self.path.parent.resolve() == folder.resolve()


def read_script(frame: FrameType) -> ScriptFile:
    """The one that this frame runs in."""
    loaded_modules()  # This reads them too, before they can be edited.
    file = frame.f_code.co_filename
    if not os.path.isfile(file):  # A notebook keeps the text of its cells where tracebacks find it.
        return ScriptFile(NOTEBOOK, cell_as_script(linecache.getlines(file)))
    return ScriptFile(Path(file).absolute(), Path(file).read_bytes(), frame.f_globals.get("__package__") or "")


def cell_as_script(lines: list[str]) -> bytes:
    """A script's usual ending replaces all after the last definition, such as a call that would train again."""
    body = getattr(parse("".join(lines)), "body", [])  # It may have the notebook's own commands.
    ends = [node.end_lineno for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return ("".join(lines[: ends[-1]]).rstrip() + ENDING).encode() if ends else NO_SOURCE
