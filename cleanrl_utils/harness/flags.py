"""The flags of every run, and reading a command line into a script's `Args`, in any of its usual spellings."""

import argparse
import dataclasses
import re
from typing import Any, get_type_hints

import tyro

from cleanrl_utils.harness.storage.args import (  # noqa: F401
    AnyArgs,
    RunArgs,
    TaskArgs,
    defaults_of,
    has_our_flag,
    refuse_foreign_code,
    saved_args,
    with_flags,
)
from cleanrl_utils.harness.storage.experiment import read_config
from cleanrl_utils.harness.storage.flag_files import flag_names, respell_flags, take_flag_file, tuned_file
from cleanrl_utils.harness.storage.paths import run_folders
from cleanrl_utils.harness.storage.source import digest
from cleanrl_utils.harness.system.console import say
from cleanrl_utils.harness.system.errors import flag


def environment_flag(default: Any) -> Any:
    """The field for a script's own flag that sets up the task. A replay may change it, as it may `--env-kwargs`."""
    return dataclasses.field(default=default, metadata={"environment": True})


def parse_flags(args_class: type[AnyArgs], argv: list[str]) -> AnyArgs:
    """tyro's parser, taught `--config` and CleanRL's spellings: `--cuda False`, `1e6` and `--torch-deterministic`."""
    hints = get_type_hints(args_class)
    types = {field.name: hints[field.name] for field in dataclasses.fields(args_class)}
    switches = {flag(name) for name in types if types[name] is bool}
    counts, reals = ({flag(name) for name in types if types[name] in (kind, kind | None)} for kind in (int, float))
    typed = [re.sub(r"^(--(no[-_])?)torch[-_]", r"\1", word) for word in argv]
    file, typed = take_flag_file(typed) if has_our_flag(args_class, "config") else (None, typed)
    run = file if file and file.is_of_a_run else None
    tuned_from = run and run.values.pop("tuned_from", None)
    words = respell_flags([*(file.words(types, typed) if file else []), *typed], switches, counts, reals)
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--env-id", default=getattr(args_class, "env_id", ""))
    env_id = parser.parse_known_args(words)[0].env_id
    is_tuned = [word for word in words if word in ("--tuned", "--no-tuned")][-1:] == ["--tuned"]
    chosen = flag_names(words if is_tuned else typed)
    shipped = tuned_file(args_class.tuned_for, env_id) if is_tuned and has_our_flag(args_class, "tuned") else None
    if shipped:
        words = respell_flags(shipped.words(types, words), switches, counts, reals) + [
            word for word in words if word != "--tuned"
        ]
        given = ", ".join(flag(name) for name in shipped.values if name in chosen)
        say(f"Tuned settings: {shipped.path}" + (f", but with your own {given}" if given else ""))
    args = tyro.cli(args_class, args=words)
    if shipped:  # By this record, runs on different tasks are one experiment.
        defaults = {name: default for name, default in defaults_of(args).items() if name in shipped.values}
        tuned_from = {"script": args.tuned_for, "file": digest(shipped.values), "defaults": defaults}
    if tuned_from and (shipped or (run and env_id == run.values["env_id"])):
        replaced = {name: default for name, default in tuned_from["defaults"].items() if name not in chosen}
        args = with_flags(args, tuned=True, tuned_from=tuned_from | {"defaults": replaced})
    if run:
        refuse_foreign_code(args, run.path.parent, named=flag_names(typed))
    return for_replay(args, words) if args.eval_only else args


def for_replay(typed: AnyArgs, words: list[str]) -> AnyArgs:
    """The run's flags need not be typed again. Typed options go over its evaluations', and these over training's."""
    folder = run_folders(typed)[0]
    trained = saved_args(type(typed), folder)
    args = tyro.cli(type(typed), args=words, default=trained)
    named = flag_names(words)
    refuse_foreign_code(args, folder, named)
    if args.env_id != trained.env_id:
        return args
    config = read_config(folder)
    evaluated_with = [config["flags"], *config.get("evaluation_changes", [])][-1].get("eval_env_kwargs", {})
    kept = {name: x for name, x in evaluated_with.items() if not ("env_kwargs" in named and name in args.env_kwargs)}
    return with_flags(
        args, env_kwargs=trained.env_kwargs | args.env_kwargs, eval_env_kwargs=kept | args.eval_env_kwargs
    )
