"""Reading flags from the file that `--config` names: YAML, JSON, or a run's `config.json`."""

import difflib
import json
import os
import re
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

import yaml

from cleanrl_utils.harness.errors import UserError, flag, require
from cleanrl_utils.harness.storage.config import EVAL_FLAGS

MAX_BYTES = 1_000_000
ALSO_REPEATED = {  # from a run's config.json, beside its training flags
    *("exp_name", "log_info", "capture_video", "deterministic", "tuned_from", *EVAL_FLAGS),
    *("save_model", "checkpoint", "checkpoint_interval", "keep_checkpoints"),
}
TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
NULL = ("", "~", "null", "Null", "NULL")
NUMBER = re.compile(
    r"[-+]?(\d+(_\d+)*(?P<fraction>\.(\d+(_\d+)*)?)?|(?P<bare>\.\d+))(?P<power>[eE][-+]?\d+)?", re.ASCII
)


class FlagFile(NamedTuple):
    path: Path
    values: dict[str, Any]  # by their fields' names. Each is text as on a command line, a list of that, a dict or None.
    is_of_a_run: bool

    def not_overridden(self, command_line: list[str]) -> dict[str, Any]:
        typed = flag_names(command_line)
        return {name: value for name, value in self.values.items() if not {name, name.removeprefix("no_")} & typed}

    def words(self, types: dict[str, Any], command_line: list[str]) -> list[str]:
        """For a script whose flags have these types."""
        switches = {f"no_{name}" for name, kind in types.items() if kind is bool}
        for name in self.values:
            similar = "".join(f". Is it {other}?" for other in difflib.get_close_matches(name, types, 1))
            require(name in types or name in switches, f"{self.path}: this script has no flag {name}{similar}")
            require(name != "config", f"{self.path} names another --config file: put all the flags into one")
            is_twice = name in switches and name.removeprefix("no_") in self.values
            require(not is_twice, f"{self.path} has both {name} and {name.removeprefix('no_')}")
        words = []
        for name, value in self.not_overridden(command_line).items():
            words += as_words(name, value, types.get(name, bool), f"{self.path}: {name}")
        return words


def as_words(name: str, value: Any, kind: Any, where: str) -> list[str]:
    kinds = {get_origin(own) or own for own in [kind, *(get_args(kind) if type(None) in get_args(kind) else [])]}
    if value is None and type(None) in kinds:
        return [f"{flag(name)}=None"]
    if kinds & {tuple, list} and isinstance(value, str | list):
        return [flag(name), *(value.split() if isinstance(value, str) else value)]
    if dict in kinds and not isinstance(value, str | list):
        return [f"{flag(name)}={json.dumps(value or {})}"]
    require(value is not None, f"{where} has no value")
    require(isinstance(value, str), f"{where} takes one value, and not {value}")
    if kind is not bool:
        return [f"{flag(name)}={value}"]
    require(value.lower() in TRUTH, f"{where} takes true or false, and not {value}")
    is_on = TRUTH[value.lower()] != name.startswith("no_")
    return [flag(("" if is_on else "no_") + name.removeprefix("no_"))]


def field_name(word: str) -> str:
    """`env_id` for `--env-id=A`."""
    return re.sub("^(no_)?torch_", r"\1", word.partition("=")[0].lstrip("-").replace("-", "_"))


def flag_names(words: list[str]) -> set[str]:
    """Those that a command line sets."""
    names = {field_name(word) for word in words if word.startswith("--")}
    return names | {name.removeprefix("no_") for name in names}


def take_flag_file(words: list[str]) -> tuple[FlagFile | None, list[str]]:
    """The file that these words name, if any, and the words without its flag."""
    places = [index for index, word in enumerate(words) if word.partition("=")[0] == "--config"]
    if not places:
        return None, words
    require(len(places) == 1, "--config takes one file, and is given twice")
    before, (word, *after) = words[: places[0]], words[places[0] :]
    require(after or "=" in word, "--config takes a file")
    name = word.partition("=")[2] if "=" in word else after.pop(0)
    return read_flag_file(Path(name)), before + after


def read_flag_file(path: Path) -> FlagFile:
    try:
        require(path.stat().st_size <= MAX_BYTES, f"{path} is too large for a file of flags")
        data = path.read_bytes()
        if path.suffix.lower() == ".json":  # YAML allows no tabs.
            data = json.dumps(json.loads(data, object_pairs_hook=without_repeats), ensure_ascii=False).encode()
        if any(isinstance(token, yaml.TagToken) for token in yaml.scan(data)):
            raise ValueError("it has a tag such as !!str: put quotes around text, and leave the tag out")
        root = yaml.compose(data, yaml.BaseLoader) or yaml.MappingNode("", [])
        require(isinstance(root, yaml.MappingNode), f"{path} must hold a flag on each line, such as `gamma: 0.9`")
        nodes = entries(root)
        is_of_a_run = {"format", "flags", "training_flags"} <= set(nodes)
        if is_of_a_run:
            nodes = experiment_flags(entries(nodes["flags"]), typed_value(nodes["training_flags"]))
        values = without_repeats([(field_name(key), flag_value(node)) for key, node in nodes.items()])
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise UserError(f"cannot read --config {path}: {' '.join(str(error).split())}") from error
    return FlagFile(path, values, is_of_a_run)


def experiment_flags(flags: dict[str, Any], training_flags: Container[str]) -> dict[str, Any]:
    """Of a run's flags, those that make its experiment and its files. Its folder and its uploads are its own."""
    return {name: node for name, node in flags.items() if name in training_flags or name in ALSO_REPEATED}


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it has {key} twice")
        found[key] = value
    return found


def entries(node: yaml.Node) -> dict[str, Any]:
    for key, _ in node.value:
        is_name = isinstance(key, yaml.ScalarNode) and (key.style or not re.fullmatch(r"<<|[-+.\d]+", key.value))
        if not is_name:
            raise ValueError(f"keys must be names, or text in quotes, unlike the one {key.start_mark}")
    return without_repeats([(key.value, value) for key, value in node.value])


def flag_value(node: yaml.Node) -> Any:
    """Text stays text, since the flag's type decides what it means."""
    if isinstance(node, yaml.SequenceNode):
        return [
            item.value if isinstance(item, yaml.ScalarNode) else json.dumps(typed_value(item)) for item in node.value
        ]
    if isinstance(node, yaml.ScalarNode):
        if node.style:  # It has quotes.
            return node.value
        return None if node.value in NULL else os.path.expanduser(node.value)
    return typed_value(node)


def typed_value(node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {key: typed_value(value) for key, value in entries(node).items()}
    if isinstance(node, yaml.SequenceNode):
        return list(map(typed_value, node.value))
    return node.value if getattr(node, "style", None) else plain_value(node.value)


def plain_value(text: str) -> Any:
    """For text without quotes. PyYAML's own rules would take 1e-3 for text, and 010 for 8."""
    if text in (*NULL, "None"):
        return None
    if number := NUMBER.fullmatch(text):
        return float(text) if any(number.group("fraction", "bare", "power")) else int(text)
    if re.fullmatch(r"[-+]?(\.(?i:inf|nan)|Infinity|NaN)", text):
        return float(text.replace(".", ""))
    if re.fullmatch(r"0(x[\da-fA-F]+|o[0-7]+|b[01]+)", text):
        return int(text, 0)
    return TRUTH.get(text.lower(), text)
