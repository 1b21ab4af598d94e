"""A name for a script's code, which its comments, docstrings and layout do not change."""

import ast
import hashlib
import warnings
from typing import Any


def code_hash(source: bytes) -> str:
    """Eight hexadecimal digits. What is not Python is named by its text, whatever its line endings."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python has shown them already, or will.
            code = ascii(outline(ast.parse(source))).encode()
    except (SyntaxError, ValueError):
        code = b"\n".join(source.splitlines())
    return hashlib.sha256(code).hexdigest()[:8]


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
