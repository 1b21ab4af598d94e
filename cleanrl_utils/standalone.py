"""Write a script with the harness inside it: one file that needs only the third-party libraries.

python -m cleanrl_utils.standalone cleanrl/ppo.py --out ppo_alone.py
"""

import ast
import dataclasses
import tokenize
from collections.abc import Iterator
from pathlib import Path

import tyro

from cleanrl_utils import cli
from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.projects.imports import imported_names, reachable_modules
from cleanrl_utils.harness.projects.source import HARNESS_FILES, PACKAGE_INIT, is_docstring

PACKAGE = "cleanrl_utils.harness"
OPENING = f'''
def unpack_harness():
    """Put the files of {PACKAGE} into a temporary folder, from which the script below imports them.

    The method comes after this function: search for "The script".
    """
    import atexit, pathlib, shutil, sys, tempfile

    files = {{}}
'''
CLOSING = """
    if "cleanrl_utils" not in sys.modules:  # It is there already in a program that loads this script's agent.
        folder = tempfile.mkdtemp(prefix="cleanrl-harness-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        for name, text in files.items():
            path = pathlib.Path(folder, "cleanrl_utils", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())
        sys.path.insert(0, folder)


unpack_harness()

# ==== The script ====
"""


@dataclasses.dataclass(frozen=True)
class Args:
    script: tyro.conf.Positional[Path]  # one of the scripts, or your edited copy
    out: Path  # a new file to write


def our_imports(tree: ast.Module) -> Iterator[tuple[ast.stmt, str]]:
    """Each import from this distribution, with the module that it names."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            yield from ((node, name) for name in modules if name.split(".")[0] in ("cleanrl", "cleanrl_utils"))


def check_import(node: ast.stmt, module: str) -> None:
    is_harness = f"{module}.".startswith(f"{PACKAGE}.")
    require(is_harness, f"line {node.lineno} has `{ast.unparse(node)}`, and only {PACKAGE} can be put inside a script")
    path = module.removeprefix(PACKAGE).replace(".", "/")
    exists = {f"{path}.py".lstrip("/"), f"{path}/__init__.py".lstrip("/")} & set(HARNESS_FILES)
    require(exists, f"line {node.lineno} imports {module}, which does not exist")


def as_literal(text: str) -> str:
    """Python's code for this string, which keeps its lines where it can."""
    return ascii(text) if "'''" in text or not text.isascii() else f"r'''{text}'''"


def first_line_of_code(tree: ast.Module) -> int:
    """The docstring, and any import from __future__, must stay above it."""
    start = 0
    for node in tree.body:
        if not (is_docstring(node) or (isinstance(node, ast.ImportFrom) and node.module == "__future__")):
            break
        start = node.end_lineno or node.lineno
    return start


def standalone(source: str) -> str:
    tree = ast.parse(source)
    imports = list(our_imports(tree))
    for node, module in imports:
        check_import(node, module)
    if not imports or OPENING in source:
        return source
    files = {"__init__.py": PACKAGE_INIT} | {f"harness/{name}": text for name, text in HARNESS_FILES.items()}
    entries = "".join(f'\n    files["{name}"] = {as_literal(text.decode())}\n' for name, text in files.items())
    lines = source.split("\n")
    start = first_line_of_code(tree)
    return "\n".join([*lines[:start], OPENING + entries + CLOSING, *lines[start:]])


def main(argv: list[str]) -> int:
    args = cli.parse(Args, argv)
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
    if modules := reachable_modules(imported_names(args.script.read_bytes(), ""), [str(args.script.parent)]):
        print(f"It still imports your own modules, which must go with it: {', '.join(m.stored_as for m in modules)}")
    return 0


if __name__ == "__main__":
    cli.run(main)
