"""What the tools' command lines share: reading them into a dataclass, and ending a mistake in its message."""

import dataclasses
import signal
import sys
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any, TypeVar

import tyro

from cleanrl_utils.harness.errors import UserError, flag
from cleanrl_utils.harness.flags import respell_flags

Args = TypeVar("Args")

# tyro would take a value such as "- no clipping" for a flag, so it gets this prefix, which no real argument can hold.
ESCAPE = "\0"
UNESCAPING = tyro.constructors.ConstructorRegistry()


@UNESCAPING.primitive_rule
def read_text(info: tyro.constructors.PrimitiveTypeInfo) -> tyro.constructors.PrimitiveConstructorSpec | None:
    if info.type not in (str, Path):
        return None
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar=info.type.__name__.upper(),
        instance_from_str=lambda words: info.type(words[0].removeprefix(ESCAPE)),
        is_instance=lambda value: isinstance(value, info.type),
        str_from_instance=lambda value: [str(value)],
    )


def escape(word: str, flags: Container[str]) -> str:
    """A word with a space in it is a value even if it begins with a dash, unless it is `--flag=some value`."""
    name = word.partition("=")[0].replace("_", "-")
    is_value = word.startswith("-") and " " in word and name not in flags
    return ESCAPE + word if is_value else word


def join_repeats(words: list[str], list_flags: Container[str]) -> list[str]:
    """`--env-ids A B` for `--env-ids A --env-ids B`, of which tyro would keep only the last."""
    joined: list[str] = []
    lists: dict[str, list[str]] = {}
    target = joined
    for word in words:
        name, equals, value = word.partition("=")
        if name in list_flags:
            target = lists.setdefault(name, [name])
            if equals:
                target.append(ESCAPE + value)
        else:
            target = joined if word.startswith("--") else target
            target.append(word)
    return joined + [word for own in lists.values() for word in own]


def call_tyro(args_class: Any, argv: list[str], return_unknown_args: Any) -> Any:
    types = {flag(field.name): field.type for field in dataclasses.fields(args_class)}
    switches = {name for name, kind in types.items() if kind in (bool, bool | None)}
    counts = {name for name, kind in types.items() if kind in (int, int | None)}
    list_flags = {name for name, kind in types.items() if kind == tuple[str, ...]}
    words = respell_flags([escape(word, types) for word in argv], switches, counts)
    module = sys.modules[args_class.__module__]
    return tyro.cli(
        args_class,
        args=join_repeats(words, list_flags),
        prog=f"python -m {module.__spec__.name}" if module.__spec__ else None,
        description=module.__doc__,
        return_unknown_args=return_unknown_args,
        config=(tyro.conf.DisallowNone,),
        registry=UNESCAPING,
    )


def parse(args_class: type[Args], argv: list[str]) -> Args:
    """Also accepts what the scripts accept: `--env_ids`, `--auto-tag False`, and `1e3` for a count.

    The help takes the program's name and its description from the module that defines `args_class`.
    """
    return call_tyro(args_class, argv, return_unknown_args=False)


def parse_known(args_class: type[Args], argv: list[str]) -> tuple[Args, list[str]]:
    """Like `parse`, and the words that are none of these flags, in their order."""
    args, others = call_tyro(args_class, argv, return_unknown_args=True)
    return args, respell_flags([word.removeprefix(ESCAPE) for word in others])


def run(main: Callable[[list[str]], int]) -> None:
    try:
        sys.exit(main(sys.argv[1:]))
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
