"""Flags as users write them: on a command line, in the file that `--config` names, and in those of `--tuned`."""

import difflib
import importlib.util
import json
import os
import re
from collections.abc import Container, Iterable
from contextlib import suppress
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

import yaml

from cleanrl_utils.harness.system.errors import flag, refusing, require

MAX_BYTES = 1_000_000
EVAL_FLAGS = ("eval_episodes", "eval_frequency", "eval_env_kwargs", "eval_max_steps", "eval_greedy")  # shape eval/
ALSO_REPEATED = {  # from a run's config.json, beside its training flags. Its folder and its uploads are its own.
    *("exp_name", "log_info", "capture_video", "deterministic", "tuned_from", *EVAL_FLAGS),
    *("save_model", "checkpoint", "checkpoint_interval", "keep_checkpoints"),
}
TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
NULL = ("", "~", "null", "Null", "NULL")


def respell_flags(
    argv: list[str], switches: Container[str] = (), counts: Container[str] = (), reals: Container[str] = ()
) -> list[str]:
    """`--env-id` for `--env_id`, `--no-cuda` for `--cuda False`, `1000` for the count `1e3`, and `0.25` for `1/4`."""
    words: list[str] = []
    for word in argv:
        if word.startswith("--"):
            name, equals, word = word.partition("=")
            name = name.replace("_", "-")
            if not equals or not (name in switches or name in counts or name in reals):
                words.append(name + equals + word)
                continue
            words.append(name)
        before = words[-1] if words else ""
        if before in switches and word.lower() == "false":
            words[-1] = "--no-" + before.removeprefix("--")
        elif before in counts and re.fullmatch(r"\d+\.?\d*[eE]\+?\d\d?", word) and float(word).is_integer():
            words.append(str(Fraction(word)))
        elif before in reals and re.fullmatch(r"\d{1,20}/[1-9]\d{0,20}", word):
            words.append(str(float(Fraction(word))))
        elif before in reals:
            words[-1] += f"={word}"  # It may begin with a minus.
        elif not (before in switches and word.lower() == "true"):
            words.append(word)
    return words


def field_name(word: str) -> str:
    """`env_id` for `--env-id=A`."""
    return re.sub("^(no_)?torch_", r"\1", word.partition("=")[0].lstrip("-").replace("-", "_"))


def flag_names(words: list[str]) -> set[str]:
    """Those that a command line sets."""
    names = {field_name(word) for word in words if word.startswith("--")}
    return names | {name.removeprefix("no_") for name in names}


class FlagFile(NamedTuple):
    path: Path
    values: dict[str, Any]  # by their fields' names. Each is text as on a command line, a list of that, a dict or None.
    is_of_a_run: bool

    def not_overridden(self, command_line: list[str]) -> dict[str, Any]:
        typed = flag_names(command_line)
        return {name: value for name, value in self.values.items() if not {name, name.removeprefix("no_")} & typed}

    def words(self, types: dict[str, Any], command_line: list[str]) -> list[str]:
        """For a script whose flags have these types."""
        for name in self.values:
            similar = "".join(f". Is it {other}?" for other in difflib.get_close_matches(name, types, 1))
            is_known = name in types or types.get(name.removeprefix("no_")) is bool
            require(is_known, f"{self.path}: this script has no flag {name}{similar}")
            require(name != "config", f"{self.path} names another --config file: put all the flags into one")
            require(f"no_{name}" not in self.values, f"{self.path} has both no_{name} and {name}")
        own = self.not_overridden(command_line)
        return [word for name in own for word in as_words(name, own[name], types.get(name, bool), self.path)]


def as_words(name: str, value: Any, kind: Any, path: Path) -> list[str]:
    kinds = {get_origin(own) or own for own in [kind, *(get_args(kind) if type(None) in get_args(kind) else [])]}
    if value is None and type(None) in kinds:
        return [f"{flag(name)}=None"]
    if kinds & {tuple, list} and isinstance(value, str | list):
        return [flag(name), *(value.split() if isinstance(value, str) else value)]
    if dict in kinds and not isinstance(value, str | list):
        return [f"{flag(name)}={json.dumps(value or {})}"]
    require(value is not None, f"{path}: {name} has no value")
    require(isinstance(value, str), f"{path}: {name} takes one value, and not {value}")
    if kind is not bool:
        return [f"{flag(name)}={value}"]
    require(value.lower() in TRUTH, f"{path}: {name} takes true or false, and not {value}")
    return [flag(name if TRUTH[value.lower()] else f"no_{name}".removeprefix("no_no_"))]


def take_flag_file(words: list[str]) -> tuple[FlagFile | None, list[str]]:
    """The file that these words name, if any, and the words without its flag."""
    places = [index for index, word in enumerate(words) if word.partition("=")[0] == "--config"]
    if not places:
        return None, words
    require(len(places) == 1, "--config takes one file, and is given twice")
    before, (word, *after) = words[: places[0]], words[places[0] :]
    require(after or "=" in word, "--config takes a file")
    return read_flag_file(Path(word.partition("=")[2] if "=" in word else after.pop(0))), before + after


def read_flag_file(path: Path) -> FlagFile:
    with refusing(f"cannot read --config {path}", OSError, ValueError, RecursionError, yaml.YAMLError):
        require(path.stat().st_size <= MAX_BYTES, f"{path} is too large for a file of flags")
        data = path.read_bytes()
        if path.suffix.lower() == ".json":  # YAML allows no tabs.
            data = json.dumps(json.loads(data, object_pairs_hook=without_repeats), ensure_ascii=False).encode()
        if any(isinstance(token, yaml.TagToken) for token in yaml.scan(data)):
            raise ValueError("it has a tag such as !!str: put quotes around text, and leave the tag out")
        root = yaml.compose(data, yaml.BaseLoader) or yaml.MappingNode("", [])
        require(root.id == "mapping", f"{path} must hold a flag on each line, such as `gamma: 0.9`")
        nodes = entries(root)
        is_of_a_run = {"format", "flags", "training_flags"} <= set(nodes)
        if is_of_a_run:
            repeated = {*ALSO_REPEATED, *typed_value(nodes["training_flags"])}
            nodes = {name: node for name, node in entries(nodes["flags"]).items() if name in repeated}
        return FlagFile(path, without_repeats((field_name(key), flag_value(nodes[key])) for key in nodes), is_of_a_run)


def without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it has {key} twice")
        found[key] = value
    return found


def entries(node: Any) -> dict[str, Any]:
    for key, _ in node.value:
        if key.id != "scalar" or (not key.style and re.fullmatch(r"<<|[-+.\d]+", key.value)):
            raise ValueError(f"keys must be names, or text in quotes, unlike the one {key.start_mark}")
    return without_repeats((key.value, value) for key, value in node.value)


def flag_value(node: Any) -> Any:
    """Text stays text, since the flag's type decides what it means."""
    if node.id == "sequence":
        return [item.value if item.id == "scalar" else json.dumps(typed_value(item)) for item in node.value]
    if node.id == "scalar" and not node.style and node.value not in NULL:  # A style is a kind of quotes.
        return os.path.expanduser(node.value)
    return typed_value(node)


def typed_value(node: Any) -> Any:
    """PyYAML's own rules would take 1e-3 for text, and 010 for 8."""
    if node.id == "mapping":
        return {key: typed_value(value) for key, value in entries(node).items()}
    if node.id == "sequence":
        return list(map(typed_value, node.value))
    if node.style:
        return node.value
    if re.fullmatch(r"[-+]?(\.?[0-9].*|\.(?i:inf|nan)|Infinity|NaN)", node.value):
        for read in (int, float, partial(int, base=0)):
            with suppress(ValueError):
                return read(re.sub(r"\.(?=[iInN])", "", node.value))
    return None if node.value in (*NULL, "None") else TRUTH.get(node.value.lower(), node.value)


def tuned_file(script: str, env_id: str) -> FlagFile:
    """The settings that `--tuned` takes, from cleanrl/tuned."""
    installed = getattr(importlib.util.find_spec("cleanrl"), "submodule_search_locations", None) or []
    places = [Path(place, "tuned") for place in [Path(__file__).parents[3] / "cleanrl", *installed]]
    folders = list(filter(Path.is_dir, places))
    require(folders, "--tuned reads files of the package cleanrl-jax: install that, or pass such a file to --config")
    scripts = ", ".join(f"{folder.name}.py" for folder in sorted(folders[0].glob("*/")))
    require(script, f"this script has no tuned settings. These have, and so do copies of them: {scripts}")
    own = folders[0] / script
    tasks = [path.relative_to(own).with_suffix("").as_posix() for path in sorted(own.rglob("*.yaml"))]
    require(env_id in tasks, f"{script}.py has no tuned settings for {env_id}. It has them for {', '.join(tasks)}")
    return read_flag_file(own / f"{env_id}.yaml")
