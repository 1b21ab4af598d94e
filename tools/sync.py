"""Copy top-level definitions from one script to every other script that has them.

python tools/sync.py cleanrl/ppo.py gae Policy     # these two
python tools/sync.py cleanrl/ppo.py                # all that differ
"""

import argparse
import ast
from collections import defaultdict
from pathlib import Path

OWN_NAMES = {"Args"}  # Each script has its own.
# These have variants, which say in their docstring's first line how they differ. Those that say the same are the same.
VARIED = {"Envs", "Policy", "Agent", "make_agent", "make_network", "TrainState", "initialise", "train", "act"}
VARIED |= {"act_with_memory", "collect", "update", "iterate", "learn", "explore", "optimiser"}
VARIED |= {"Transition", "Sample", "Memory", "FrameBuffer", "CategoricalQNetwork"}


def label(name: str, node: ast.stmt) -> str:
    """What a definition has in common with those that must have its source."""
    if name in VARIED and isinstance(node, ast.FunctionDef | ast.ClassDef):
        summary, _, _ = (ast.get_docstring(node) or "").partition("\n")
        return f"{name}: {summary}"
    return name


def defined_name(node: ast.stmt) -> str | None:
    match node:
        case ast.Import() | ast.ImportFrom() | ast.Expr(value=ast.Constant()):
            return None
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
            return ast.unparse(target)
        case ast.Expr(value=ast.Call(func=function)):  # such as `f.defvjp(...)`
            return ast.unparse(function)
        case ast.If(test=ast.Compare(left=ast.Name(id="__name__"))):
            return "__main__"
    return ast.unparse(node).partition("\n")[0]


def definitions(source: str) -> dict[str, slice]:
    """The lines of each shared top-level statement, decorators included, by its label."""
    found = {}
    counts: dict[str, int] = defaultdict(int)
    for node in ast.parse(source).body:
        name = defined_name(node)
        if name and name not in OWN_NAMES:
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            key = label(name, node)
            counts[key] += 1
            found[key if counts[key] == 1 else f"{key}: {counts[key]}"] = slice(first - 1, node.end_lineno)
    return found


def plain_name(key: str) -> str:
    return key.partition(":")[0]


def texts(script: Path) -> dict[str, list[str]]:
    source = script.read_text("utf-8")
    return {key: source.split("\n")[lines] for key, lines in definitions(source).items()}


def differences(origin: Path, target: Path) -> list[str]:
    """The labels that both scripts have, with different source."""
    ours = texts(origin)
    return [key for key, text in texts(target).items() if ours.get(key, text) != text]


def copy(origin: Path, target: Path, name: str) -> None:
    source = target.read_text("utf-8")
    lines = source.split("\n")
    lines[definitions(source)[name]] = texts(origin)[name]
    target.write_text("\n".join(lines), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("script", type=Path, help="the script to copy from; its neighbours are changed")
    parser.add_argument("names", nargs="*", help="the definitions to copy; all, if none is given")
    args = parser.parse_args()
    if not args.script.is_file():
        parser.error(f"there is no file {args.script}")
    if unknown := set(args.names) - set(map(plain_name, texts(args.script))):
        parser.error(f"{args.script} has no shared definition named {', '.join(sorted(unknown))}")
    for target in sorted(args.script.parent.glob("[!_]*.py")):
        for key in differences(args.script, target):
            if plain_name(key) in args.names or not args.names:
                copy(args.script, target, key)
                print(f"{target}: {plain_name(key)}")


if __name__ == "__main__":
    main()
