"""Copy top-level definitions from one script to every other script that has them.

python tools/sync.py cleanrl/ppo.py gae Run     # these two
python tools/sync.py cleanrl/ppo.py             # all that differ
"""

import argparse
import ast
from pathlib import Path

# Each script has its own version of these.
OWN_NAMES = {"Args", "Envs", "Policy", "Agent", "TrainState", "learn", "explore", "act", "evaluate", "train"}


def definitions(source: str) -> dict[str, slice]:
    """The lines of each shared top-level function, class and assignment, decorators included."""
    found = {}
    for node in ast.parse(source).body:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                found[name] = slice(min(n.lineno for n in [node, *node.decorator_list]) - 1, node.end_lineno)
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                found[name] = slice(node.lineno - 1, node.end_lineno)
            case ast.If(test=ast.Compare(left=ast.Name(id="__name__"))):
                found["__main__"] = slice(node.lineno - 1, node.end_lineno)
    return {name: lines for name, lines in found.items() if name not in OWN_NAMES}


def texts(script: Path) -> dict[str, list[str]]:
    source = script.read_text("utf-8")
    return {name: source.split("\n")[lines] for name, lines in definitions(source).items()}


def differences(origin: Path, target: Path) -> list[str]:
    """The names that both scripts define, with different source."""
    ours = texts(origin)
    return [name for name, text in texts(target).items() if ours.get(name, text) != text]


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
    if unknown := set(args.names) - set(texts(args.script)):
        parser.error(f"{args.script} has no shared definition named {', '.join(sorted(unknown))}")
    for target in sorted(args.script.parent.glob("*.py")):
        for name in differences(args.script, target):
            if name in args.names or not args.names:
                copy(args.script, target, name)
                print(f"{target}: {name}")


if __name__ == "__main__":
    main()
