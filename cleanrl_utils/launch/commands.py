"""Split a command into words, find the scripts that it names, and read the flags to vary in it."""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Sequence
from itertools import pairwise, product
from pathlib import Path

from cleanrl_utils.harness.storage.source import has_code
from cleanrl_utils.harness.system.errors import refusing, require
from cleanrl_utils.harness.system.modules import Module, find_spec, imported_names, reachable_modules

PYTHON = re.compile(r"(.*/)?python[\d.]*")
SHELL_OPERATOR = re.compile(r"\|\|?|&&?|;|>>?|<|2>&1")
SET_BY_LAUNCHER = {  # a script's flag, and the launcher's that stands for it
    "--env-id": "--env-ids",
    "--seed": "--start-seed",
    "--num-seeds": "the launcher's own --num-seeds",
    "--run-dir": "--runs-dir",
}


def flag_in(word: str) -> str:
    """`--env-id` for `--env_id=A`."""
    return word.partition("=")[0].replace("_", "-")


def refuse_launchers_flag(word: str, where: object) -> None:
    flag = flag_in(word)
    require(flag not in SET_BY_LAUNCHER, f"leave {flag} out of {where}, and use {SET_BY_LAUNCHER.get(flag)}")


def split_command(command: str) -> list[str]:
    with refusing(f"cannot read --command {command}", ValueError):
        words = shlex.split(command.replace("\\\n", ""))
    require(words, "--command is empty")
    for word in words:
        refuse_launchers_flag(word, "--command")
        require(not SHELL_OPERATOR.fullmatch(word), f"--command is not run by a shell: for {word}, write a script")
    return list(map(os.path.expanduser, words))


def split_values(text: str) -> list[str]:
    """At the commas, except those inside the brackets of JSON."""
    values = [""]
    depth = 0
    for character in text:
        depth += (character in "[{") - (character in "]}")
        if character == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += character
    return list(map(str.strip, values))


def read_lists(option: str, words: Sequence[str], commands: list[list[str]]) -> dict[str, list[str]]:
    """The values of each `FLAG=VALUE,VALUE`, as text. `option` is for the messages."""
    fixed = {flag_in(word).replace("--no-", "--", 1) for command in commands for word in command}
    lists: dict[str, list[str]] = {}
    for word in words:
        name = flag_in(word)
        values = split_values(word.partition("=")[2])
        is_list = re.fullmatch(r"\w[\w.-]*", name) and all(values) and len(set(values)) == len(values)
        require(is_list, f"{option} {word}: write FLAG=VALUE,VALUE without spaces, and each value once")
        refuse_launchers_flag(f"--{name}", option)
        require(f"--{name}" not in fixed, f"{option} {word}: --command sets --{name} already")
        require(name not in lists, f"{option} names {name} twice")
        lists[name] = values
    return lists


def grid(lists: dict[str, list[str]]) -> list[dict[str, str]]:
    return [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]


def as_words(flags: dict[str, str]) -> list[str]:
    return [f"--{flag}={value}" for flag, value in flags.items()]


def shebang(path: str | Path) -> bytes:
    """The file's first line, if that names an interpreter."""
    with open(path, "rb") as file:
        return file.readline() if file.read(2) == b"#!" else b""


def python_path(words: Sequence[str]) -> list[str]:
    """The folders that a command gives in `env PYTHONPATH=...`."""
    return [folder for word in words if word.startswith("PYTHONPATH=") for folder in re.split("[=:]", word)[1:]]


def modules_in(words: Iterable[str]) -> list[str]:
    """Those that are named as in my_module:MyEnv-v0 and --env-wrappers=my_module:wrap."""
    return [named[2] for word in words if (named := re.fullmatch(r"(--[\w-]+=)?([\w.]+):\w[\w./-]*", word))]


def imported_modules(words: Sequence[str], scripts: Iterable[Path], named: Iterable[str]) -> list[Module]:
    """The user's own that the import statements of these scripts lead to, and those that flags have `named`."""
    module = dict(pairwise(words)).get("-m", "")
    roots = python_path(words)
    found = reachable_modules(modules_in(named), [".", *roots])
    for script in scripts:
        package = module if script.stem == "__main__" else module.rpartition(".")[0]
        home = "." if module else str(script.resolve().parent)
        found += reachable_modules(imported_names(script.read_bytes(), package), [home, *roots])
    return [module for module in dict.fromkeys(found) if has_code(module.source)]


def module_file(module: str, words: Sequence[str]) -> list[str]:
    """The file that `python -m module` runs, if it can be found without importing it."""
    specs = (find_spec(name, [".", *python_path(words)]) for name in (f"{module}.__main__", module))
    return [str(spec.origin) for spec in specs if spec and spec.has_location][:1]


def named_scripts(words: Sequence[str]) -> list[Path]:
    """The files whose text decides what a command does: `idea.py`, `./train` and the module of `-m package.idea`."""
    scripts = []
    on_path = []
    for before, word in pairwise(["", *words]):
        if before == "-m":
            scripts += module_file(word, words)
        elif PYTHON.fullmatch(word):
            continue
        elif os.path.isfile(word) and (word.endswith((".py", ".sh")) or PYTHON.fullmatch(before) or shebang(word)):
            scripts.append(word)
        elif (program := shutil.which(word)) and shebang(program):
            on_path.append(program)
    # Beside a script, a program on the PATH is a wrapper, whose upgrade should not void finished runs.
    return list(dict.fromkeys(map(Path, scripts or on_path[:1])))
