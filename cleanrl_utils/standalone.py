"""Write a script with the harness inside it: one file that needs only the third-party libraries.

python -m cleanrl_utils.standalone cleanrl/ppo.py --out ppo_alone.py
"""

import ast
import textwrap
import tokenize
from collections.abc import Callable
from pathlib import Path

from cleanrl_utils import cli
from cleanrl_utils.harness.errors import UserError, require

PACKAGE = "cleanrl_utils.harness"
OPENING = f'''
def load_harness():
    """The parts of {PACKAGE} that this script uses. In a function, their names cannot clash with its own.

    The method comes after this function: search for "The script".
    """
'''
CLOSING = """
    return locals()


HARNESS = load_harness()

# ==== The script ====
"""


def our_imports(source: str) -> list[ast.ImportFrom]:
    """The imports from the harness, from the last line up. Any other from this package is refused."""
    found = []
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
        if not any(module.split(".")[0] in ("cleanrl", "cleanrl_utils") for module in modules):
            continue
        if not (isinstance(node, ast.ImportFrom) and modules[0].startswith(f"{PACKAGE}.")) or node.names[0].name == "*":
            cure = f"only `from {PACKAGE}.MODULE import NAME` can be put inside a script"
            raise UserError(f"line {node.lineno} has `{ast.unparse(node)}`, and {cure}")
        found.append(node)
    return sorted(found, key=lambda node: (node.lineno, node.col_offset), reverse=True)


def replace_imports(source: str, replacement: Callable[[ast.ImportFrom], list[str]]) -> str:
    """`source` with these statements in place of each import from the harness."""
    lines = source.encode().split(b"\n")  # Columns are counted in bytes.
    for node in our_imports(source):
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        before, after = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
        separator = b"; " if before.strip() else b"\n" + before
        new = before + separator.join(statement.encode() for statement in replacement(node)) + after
        lines[first : last + 1] = [new] if new.strip() else []
    return b"\n".join(lines).decode()


def gather(source: str, modules: dict[str, str]) -> None:
    """Add the harness's modules that `source` needs, each after those that it needs itself."""
    for node in reversed(our_imports(source)):
        name = str(node.module).removeprefix(f"{PACKAGE}.")
        if name not in modules:
            path = Path(__file__).with_name("harness") / f"{name}.py"
            require(path.is_file(), f"line {node.lineno} imports {node.module}, which does not exist")
            text = path.read_text("utf-8")
            gather(text, modules)
            modules[name] = replace_imports(text, lambda _: [])


def look_up(node: ast.ImportFrom) -> list[str]:
    return [f'{alias.asname or alias.name} = HARNESS["{alias.name}"]' for alias in node.names]


def standalone(source: str) -> str:
    modules: dict[str, str] = {}
    gather(source, modules)
    if not modules:
        return source
    parts = "".join(f"\n# ==== {name} ====\n\n{text}" for name, text in modules.items())
    harness = OPENING + textwrap.indent(parts, "    ") + CLOSING
    script = replace_imports(source, look_up)
    # The docstring, and any import from __future__, must stay first.
    start = 0
    for node in ast.parse(script).body:
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if not (is_docstring or (isinstance(node, ast.ImportFrom) and node.module == "__future__")):
            break
        start = node.end_lineno or node.lineno
    lines = script.split("\n")
    return "\n".join([*lines[:start], harness, *lines[start:]])


def main(argv: list[str]) -> int:
    parser = cli.new_parser("standalone", __doc__)
    parser.add_argument("script", type=Path, metavar="SCRIPT", help="one of the scripts, or your edited copy")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a new file to write")
    args = parser.parse_args(argv)
    require(not args.out.exists(), f"{args.out} exists already: delete it, or choose another --out")
    try:
        with tokenize.open(args.script) as file:
            text = standalone(file.read())
            encoding = file.encoding
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{args.script} is not valid Python: {error}") from error
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text(text, "utf-8" if encoding == "utf-8-sig" else encoding)
    print(f"Wrote {args.out}")
    return 0


if __name__ == "__main__":
    cli.run(main)
