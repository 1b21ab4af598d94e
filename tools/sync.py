"""Keeps a top-level definition the same in all scripts that have it, apart from the variants in variants.toml.

python tools/sync.py cleanrl/ppo.py gae Policy     # copy these two to the other scripts
python tools/sync.py cleanrl/ppo.py                # copy all that differ
"""

import ast
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

import tyro

OWN_NAMES = {"Args"}  # Each script has its own.
VARIANTS = Path(__file__).with_name("variants.toml")

Variants = dict[str, list[list[str]]]  # a definition's name -> the groups of scripts that each have a variant of it


def read_variants() -> Variants:
    return tomllib.loads(VARIANTS.read_text("utf-8"))


def variant_of(variants: Variants, name: str, script: str) -> int:
    """The number of the script's group, from 1. The scripts that are in no group share variant 0."""
    return next((number for number, group in enumerate(variants.get(name, []), 1) if script in group), 0)


def scripts_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!_]*.py"))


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
    """The lines of each shared top-level statement, decorators included. A second one named `f` is `f#2`."""
    found = {}
    counts: dict[str, int] = defaultdict(int)
    for node in ast.parse(source).body:
        name = defined_name(node)
        if name and name not in OWN_NAMES:
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            counts[name] += 1
            found[name if counts[name] == 1 else f"{name}#{counts[name]}"] = slice(first - 1, node.end_lineno)
    return found


def sources(script: Path) -> dict[str, str]:
    """The source of each of the script's shared definitions, by name."""
    source = script.read_text("utf-8")
    lines = source.split("\n")
    return {name: "\n".join(lines[span]) for name, span in definitions(source).items()}


def differences(origin: Path, target: Path, variants: Variants) -> list[str]:
    """The definitions whose source should be the same in both scripts, and is not."""
    ours = sources(origin)
    differing = [name for name, source in sources(target).items() if ours.get(name, source) != source]
    return [
        name for name in differing if variant_of(variants, name, origin.stem) == variant_of(variants, name, target.stem)
    ]


def problems(folder: Path, variants: Variants) -> list[str]:
    """Each way in which the folder's scripts and the table of variants disagree."""
    by_name: dict[str, dict[str, str]] = {name: {} for name in variants}
    for script in scripts_in(folder):
        for name, source in sources(script).items():
            by_name.setdefault(name, {})[script.stem] = source
    found = []
    for name, by_script in by_name.items():
        found += source_problems(name, by_script, variants)
        if name in variants:
            found += entry_problems(name, by_script, variants)
    return found


def source_problems(name: str, by_script: dict[str, str], variants: Variants) -> list[str]:
    """Scripts must have the same source of `name` if they have the same variant, and only then."""
    found = []
    first_with_variant: dict[int, str] = {}
    first_with_source: dict[str, str] = {}
    for script, source in by_script.items():
        variant = variant_of(variants, name, script)
        peer = first_with_variant.setdefault(variant, script)
        twin = first_with_source.setdefault(source, script)
        if by_script[peer] != source:
            found.append(f"{name} differs between {peer} and {script}: sync it, or list the variant")
        elif variant_of(variants, name, twin) != variant:
            found.append(f"{name} is the same in {twin} and {script}, but is listed as two variants")
    return found


def entry_problems(name: str, by_script: dict[str, str], variants: Variants) -> list[str]:
    """The table's entry for `name` must split scripts that have it."""
    listed = [script for group in variants[name] for script in group]
    found = [f"{name} is listed for {script}, which does not define it" for script in listed if script not in by_script]
    found += [f"{name} is listed twice for {script}" for script in sorted(set(listed)) if listed.count(script) > 1]
    if len({variant_of(variants, name, script) for script in by_script}) < 2:
        found.append(f"{name} is listed, but has no two variants")
    return found


def copy(origin: Path, target: Path, name: str) -> None:
    source = target.read_text("utf-8")
    lines = source.split("\n")
    lines[definitions(source)[name]] = [sources(origin)[name]]
    target.write_text("\n".join(lines), "utf-8")


def main(script: Path, names: tuple[str, ...] = (), /) -> None:
    """Copy top-level definitions from one script to every other script that has the same variant of them.

    Args:
        script: the script to copy from; the others in its folder are changed
        names: the definitions to copy; all, if none is given
    """
    if not script.is_file():
        sys.exit(f"error: there is no file {script}")
    if unknown := set(names) - set(sources(script)):
        sys.exit(f"error: {script} has no shared definition named {', '.join(sorted(unknown))}")
    variants = read_variants()
    for target in scripts_in(script.parent):
        for name in differences(script, target, variants):
            if name in names or not names:
                copy(script, target, name)
                print(f"{target}: {name}")


if __name__ == "__main__":
    tyro.cli(main)
