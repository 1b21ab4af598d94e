"""What the tools' command lines share: reading them into a dataclass, and ending a mistake in its message."""

import dataclasses
import signal
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import tyro

from cleanrl_utils.harness.storage.flag_files import respell_flags, take_flag
from cleanrl_utils.harness.system.errors import UserError, flag, require

Args = TypeVar("Args", bound=Any)


def parse(args_class: type[Args], argv: list[str], **options: Any) -> Args:
    """Also accepts what the scripts accept: `--env_ids`, `--auto-tag False`, and `1e3` for a count.

    The help takes the program's name and its description from the module that defines `args_class`.
    """
    types = {field.name: field.type for field in dataclasses.fields(args_class)}
    words = respell_flags(argv, types)
    for name in [flag(name) for name in types if types[name] == tuple[str, ...]]:  # tyro would keep only the last
        require(len(take_flag(words, name)[0]) < 2, f"give {name} once, with all its values after it")
    module = sys.modules[args_class.__module__]
    return tyro.cli(
        args_class,
        args=words,
        prog=f"python -m {module.__spec__.name}" if module.__spec__ else None,
        description=module.__doc__,
        config=(tyro.conf.DisallowNone,),
        **options,
    )


def parse_known(args_class: type[Args], argv: list[str]) -> tuple[Args, list[str]]:
    """Like `parse`, and the words that are none of these flags, in their order."""
    return parse(args_class, argv, return_unknown_args=True)  # type: ignore[return-value]


def run(main: Callable[[list[str]], int]) -> None:
    try:
        sys.exit(main(sys.argv[1:]))
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
