"""A notebook's cell as a run folder's `script.py`."""

import ast

NO_SOURCE = b'raise SystemExit("error: the code of this run was in no file, and could not be stored")\n'
ENDING = '\n\n\nif __name__ == "__main__":\n    main(Args, train)\n'


def cell_as_script(lines: list[str]) -> bytes:
    """A script's usual ending replaces all after the last definition, such as a call that would train again."""
    try:
        body = ast.parse("".join(lines)).body
    except SyntaxError:  # It has the notebook's own commands.
        body = []
    ends = [node.end_lineno for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return ("".join(lines[: ends[-1]]).rstrip() + ENDING).encode() if ends else NO_SOURCE
