"""The code that a run stores: the harness, and its script, which is known by a hash that ignores comments."""

import ast
import hashlib
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any

NO_SOURCE = b'raise SystemExit("error: the code of this run was in no file, and could not be stored")\n'
ENDING = '\n\n\nif __name__ == "__main__":\n    main(Args, train)\n'


def python_files(folder: Path) -> dict[str, bytes]:
    """Those in its subfolders too, by their paths within it."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(folder.rglob("*.py"))}


# Read on import, in case of an upgrade during the run.
HARNESS_FILES = python_files(Path(__file__).parents[1])
PACKAGE_INIT = (Path(__file__).parents[2] / "__init__.py").read_bytes()


@lru_cache  # Hundreds of runs store the same script, and parsing it is slow.
def code_hash(source: bytes) -> str:
    """Eight hexadecimal digits. What is not Python is named by its text, whatever its line endings."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python has shown them already, or will.
            code = ascii(outline(ast.parse(source))).encode()
    except (SyntaxError, ValueError):
        code = b"\n".join(source.splitlines())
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
        return ["JoinedStr", [outline(part) for part in node.values if outline(part) != ["Constant", ""]]]
    fields = [[name, outline(value)] for name, value in ast.iter_fields(node)]
    return [type(node).__name__, [[name, value] for name, value in fields if value not in (None, [])]]


def is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def cell_as_script(lines: list[str]) -> bytes:
    """A script's usual ending replaces all after the last definition, such as a call that would train again."""
    try:
        body = ast.parse("".join(lines)).body
    except SyntaxError:  # It has the notebook's own commands.
        body = []
    ends = [node.end_lineno for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return ("".join(lines[: ends[-1]]).rstrip() + ENDING).encode() if ends else NO_SOURCE
