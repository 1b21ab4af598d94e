"""Split a command into words, and find the scripts that it names."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.projects.imports import Module, imported_names, reachable_modules
from cleanrl_utils.harness.projects.source import has_code

PYTHON = re.compile(r"(.*/)?python[\d.]*")
SHELL_OPERATORS = ("|", "||", "&", "&&", ";", ">", ">>", "<", "2>&1")
SET_BY_LAUNCHER = {  # a script's flag, and the launcher's that stands for it
    "--env-id": "--env-ids",
    "--seed": "--start-seed",
    "--num-seeds": "the launcher's own --num-seeds",
    "--run-dir": "--runs-dir",
}


def flag_in(word: str) -> str:
    """`--env-id` for `--env_id=A`."""
    return word.partition("=")[0].replace("_", "-")


def split_command(command: str) -> list[str]:
    try:
        words = shlex.split(command.replace("\\\n", ""))
    except ValueError as error:
        raise UserError(f"cannot read --command {command}: {error}") from error
    require(words, "--command is empty")
    for word in words:
        if (flag := flag_in(word)) in SET_BY_LAUNCHER:
            raise UserError(f"leave {flag} out of --command, and use {SET_BY_LAUNCHER[flag]}")
        if word in SHELL_OPERATORS:
            raise UserError(f"--command is not run by a shell, so {word} would be an argument: use a shell script")
    return [os.path.expanduser(word) for word in words]


def has_shebang(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(2) == b"#!"


def python_path(words: list[str]) -> list[str]:
    """The folders that a command gives in `env PYTHONPATH=...`."""
    given = [word.removeprefix("PYTHONPATH=") for word in words if word.startswith("PYTHONPATH=")]
    return [folder for folders in given for folder in folders.split(":")]


def modules_in(words: Iterable[str]) -> list[str]:
    """Those that are named as in my_module:MyEnv-v0 and --env-wrappers=my_module:wrap."""
    return [named[2] for word in words if (named := re.fullmatch(r"(--[\w-]+=)?([\w.]+):\w[\w./-]*", word))]


def imported_modules(words: list[str], scripts: Iterable[Path], named: Iterable[str]) -> list[Module]:
    """The user's own that the import statements of these scripts lead to, and those that flags have `named`."""
    module = dict(pairwise(words)).get("-m", "")
    found = reachable_modules(modules_in(named), [".", *python_path(words)])
    for script in scripts:
        package = module if script.stem == "__main__" else module.rpartition(".")[0]
        home = "." if module else str(script.resolve().parent)
        found += reachable_modules(imported_names(script.read_bytes(), package), [home, *python_path(words)])
    return [module for module in found if has_code(module.source)]


def module_file(module: str, words: list[str]) -> str | None:
    """The file that `python -m module` runs, found without importing it."""
    roots = [".", *python_path(words)]
    with suppress(ImportError, ValueError):  # It may be another interpreter's.
        if spec := importlib.util.find_spec(module.split(".")[0]):
            roots += map(os.path.dirname, spec.submodule_search_locations or [spec.origin or ""])
    paths = (os.path.join(root, *module.split(".")) + end for root in roots for end in ("/__main__.py", ".py"))
    return next(filter(os.path.isfile, paths), None)


def named_scripts(words: list[str]) -> list[Path]:
    """The files whose text decides what a command does: `idea.py`, `./train` and the module of `-m package.idea`."""
    scripts = []
    on_path = []
    for before, word in pairwise(["", *words]):
        if before == "-m":
            if file := module_file(word, words):
                scripts.append(file)
        elif PYTHON.fullmatch(word):
            continue
        elif os.path.isfile(word) and (word.endswith((".py", ".sh")) or PYTHON.fullmatch(before) or has_shebang(word)):
            scripts.append(word)
        elif (program := shutil.which(word)) and has_shebang(program):
            on_path.append(program)
    # Beside a script, a program on the PATH is a wrapper, whose upgrade should not void finished runs.
    return [Path(path) for path in scripts or on_path[:1]]


def output_of(*words: str) -> str:
    """What a program prints, or nothing if it is missing or fails."""
    if not shutil.which(words[0]):
        return ""
    answer = subprocess.run(words, capture_output=True, text=True)
    return "" if answer.returncode else answer.stdout.strip()
