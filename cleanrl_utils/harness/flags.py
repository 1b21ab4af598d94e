"""The flags of every run, and reading a command line into a script's `Args`, in any of its usual spellings."""

import argparse
import copy
import dataclasses
import inspect
import json
import math
import re
from collections.abc import Container
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_type_hints

import tyro

from cleanrl_utils.harness.checks import check_range
from cleanrl_utils.harness.errors import flag, require
from cleanrl_utils.harness.progress import say
from cleanrl_utils.harness.projects.flag_files import flag_names, take_flag_file
from cleanrl_utils.harness.projects.foreign_code import refuse_foreign_code
from cleanrl_utils.harness.projects.project import ScriptFile, read_script
from cleanrl_utils.harness.projects.tuned import tuned_file, tuned_record
from cleanrl_utils.harness.storage.config import EVAL_FLAGS, latest_evaluation, training_flags
from cleanrl_utils.harness.storage.older_formats import flags_added_since, task_as_trained
from cleanrl_utils.harness.storage.paths import run_folders

JsonObject = Annotated[
    dict[str, Any],
    tyro.constructors.PrimitiveConstructorSpec(1, "JSON", lambda words: json.loads(words[0]), bool, lambda d: [str(d)]),
]
NOT_TRAINING = {  # the shared flags that do not shape training, and so may change when a run resumes
    *("num_seeds", "exp_name", "run_dir", "cuda", "deterministic", "spread_seeds", "pin_threads"),
    "envs_per_process",
    *("save_model", "checkpoint", "checkpoint_interval", "keep_checkpoints", "log_info", "capture_video"),
    *(*EVAL_FLAGS, "eval_seed", "eval_only", "eval_out"),
    *("track", "wandb_project_name", "wandb_entity", "upload_model", "hf_entity", "hf_public"),
}
ENV_FLAGS = ("env_id", "env_kwargs", "env_backend", "env_wrappers")  # A replay may change these too.
MAX_SEEDS = 1024
CONFIG_FIELD: Any = dataclasses.field(default=None, metadata={"training": False})
TUNED_FIELD: Any = dataclasses.field(default=False, metadata={"training": False})
TUNED_RECORD_FIELD: Any = dataclasses.field(default=None, hash=False, repr=False, metadata={"training": False})


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunArgs:
    """The flags of every run. A script's `Args` adds those of its method, and may give these other defaults."""

    env_id: str
    env_kwargs: JsonObject = dataclasses.field(default_factory=dict, hash=False)  # passed on to the environment
    config: str | None = CONFIG_FIELD  # read flags from a YAML file or a run's config.json; the command line wins
    tuned: bool = TUNED_FIELD  # take the settings that we ship for this script and task; other flags win
    tuned_from: tyro.conf.Suppress[dict[str, Any] | None] = TUNED_RECORD_FIELD  # which of its flags those decided
    seed: int = 1  # decides the weights, the actions and the environments' seeds
    num_seeds: int = 1  # train this many seeds together, from --seed on, each into a run folder of its own
    total_timesteps: int
    exp_name: str = ""  # names the experiment in folders and figures; if empty, the script's name
    run_dir: str | None = None  # the run's folder, resumed if it exists; else $CLEANRL_RUN_DIR, or a new one in runs/
    init_from: str | None = None  # start from the weights and normalisers of this run folder, or hf://owner/name
    save_model: bool = True  # write checkpoints, to resume and replay from
    checkpoint_interval: float = 60.0  # seconds between checkpoints
    keep_checkpoints: bool = False  # keep the agent of each evaluation, beside the latest and the best
    checkpoint: str = "latest"  # which agent --eval-only or --init-from takes: latest, best or a step
    log_info: tuple[str, ...] = ()  # log these keys of `info` at each episode's end, such as is_success
    eval_episodes: int = 10  # test episodes per evaluation; 0 for none
    eval_frequency: int = 250_000  # steps between evaluations; 0 for the final one alone
    eval_env_kwargs: JsonObject = dataclasses.field(default_factory=dict, hash=False)  # evaluations' own --env-kwargs
    eval_max_steps: int | None = None  # cut a test episode off here; else at 100,000 steps, or the task's own limit
    eval_seed: int = 0  # with --eval-only, another value plays other test episodes than training's evaluations did
    eval_greedy: bool = False  # evaluate with the most probable or highest-valued action, and never sample
    eval_only: bool = False  # evaluate the checkpoint in --run-dir, and do not train
    eval_out: str | None = None  # with --eval-only, write each episode's return to this new CSV file
    capture_video: bool = False  # record a video of one episode of each evaluation
    track: bool = False  # mirror the logs to Weights & Biases
    wandb_project_name: str = "cleanRL"  # the Weights & Biases project
    wandb_entity: str | None = None  # the Weights & Biases team
    upload_model: bool = False  # upload the finished run to the Hugging Face Hub
    hf_entity: str = ""  # the user or organisation there; if empty, the token's own
    hf_public: bool = False  # let everyone see the upload, which is otherwise private
    cuda: bool = True  # use a GPU if JAX finds one
    deterministic: bool = True  # use reproducible GPU kernels; also spelt --torch-deterministic
    spread_seeds: bool = True  # share the seeds out among all cores, or all GPUs
    pin_threads: bool = True  # keep a small run's threads on one or two cores, while that is faster

    script: ClassVar[ScriptFile] = ScriptFile(Path(__file__), b"")
    tuned_for: ClassVar[str] = ""  # the script whose settings --tuned takes

    def __init_subclass__(cls) -> None:
        """Read the script that defines `Args` now, since it may be edited while it runs."""
        if cls.script.path == Path(__file__):
            cls.script = read_script(inspect.stack(0)[1].frame)

    def __post_init__(self) -> None:
        object.__setattr__(self, "exp_name", self.exp_name or self.script.name)
        is_unread = self.config is not None and has_config_flag(type(self))
        require(not is_unread, "`config` is read on the command line: call parse_flags(Args, ['--config', FILE])")
        is_unread = self.tuned and has_tuned_flag(type(self)) and not self.tuned_from
        require(not is_unread, "`tuned` is read on the command line: call parse_flags(Args, ['--tuned'])")
        check_range(self, 1, MAX_SEEDS, "num_seeds")
        check_range(self, 0, 2**32 - self.num_seeds, "seed")
        check_range(self, 0, math.inf, "checkpoint_interval", "eval_frequency")
        check_range(self, 1, math.inf, "eval_max_steps")
        check_range(self, 0, 10_000, "eval_episodes")
        require(isinstance(self.env_kwargs, dict), "--env-kwargs takes a JSON object, in braces")
        require(isinstance(self.eval_env_kwargs, dict), "--eval-env-kwargs takes a JSON object, in braces")
        require(self.eval_episodes or not self.eval_env_kwargs, "--eval-env-kwargs needs --eval-episodes")
        needs_episodes = self.capture_video or self.eval_only
        require(self.eval_episodes or not needs_episodes, "--eval-episodes 0 leaves none to show")
        require(re.fullmatch("latest|best|[0-9]+", str(self.checkpoint)), "--checkpoint takes latest, best or a step")
        takes_one = self.eval_only or self.init_from
        require(self.checkpoint == "latest" or takes_one, "--checkpoint goes with --eval-only or --init-from")
        check_range(self, 0, 2**32 - 1, "eval_seed")
        require(self.eval_only or not (self.eval_out or self.eval_seed), "--eval-out and --eval-seed need --eval-only")
        require(self.save_model or not self.upload_model, "--upload-model needs --save-model")
        require(self.upload_model or not self.hf_public, "--hf-public needs --upload-model")
        require(not (self.eval_only and self.upload_model), "--upload-model goes with the training command")
        keeps_some = self.save_model and self.eval_episodes
        require(keeps_some or not self.keep_checkpoints, "--keep-checkpoints needs --save-model and --eval-episodes")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskArgs(RunArgs):
    """The flags of every run, for a script that takes environments of any library."""

    env_backend: Literal["auto", "envpool", "gymnasium", "subprocess", "jax"] = "auto"  # auto chooses by the id
    env_wrappers: tuple[str, ...] = ()  # from a Python environment to another, as my_module:wrap, innermost first
    envs_per_process: int = 1  # with --env-backend subprocess, the copies that one process steps in turn

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, 1, math.inf, "envs_per_process")
        takes_it = self.env_backend == "subprocess" or self.eval_only  # A replay's backend is yet to be read.
        require(takes_it or self.envs_per_process == 1, "--envs-per-process needs --env-backend subprocess")


AnyArgs = TypeVar("AnyArgs", bound=RunArgs)


def training_flag_names(args: RunArgs) -> list[str]:
    """Those that define an experiment. A script's own flag does, unless it has `metadata={"training": False}`."""
    fields = [field for field in dataclasses.fields(args) if field.metadata.get("training", True)]
    return [field.name for field in fields if field.name not in NOT_TRAINING]


def environment_flag(default: Any) -> Any:
    """The field for a script's own flag that sets up the task. A replay may change it, as it may `--env-kwargs`."""
    return dataclasses.field(default=default, metadata={"environment": True})


def environment_flag_names(args: RunArgs) -> list[str]:
    fields = dataclasses.fields(args)
    return [field.name for field in fields if field.name in ENV_FLAGS or field.metadata.get("environment")]


def parse_flags(args_class: type[AnyArgs], argv: list[str]) -> AnyArgs:
    """tyro's parser, taught `--config` and CleanRL's spellings: `--cuda False`, `1e6` and `--torch-deterministic`."""
    hints = get_type_hints(args_class)
    types = {field.name: hints[field.name] for field in dataclasses.fields(args_class)}
    switches = {flag(field.name) for field in dataclasses.fields(args_class) if field.type in (bool, "bool")}
    counts = {flag(name) for name, kind in types.items() if kind in (int, int | None)}
    reals = {flag(name) for name, kind in types.items() if kind in (float, float | None)}
    typed = [re.sub(r"^(--(no[-_])?)torch[-_]", r"\1", word) for word in argv]
    file = None
    if has_config_flag(args_class):
        file, typed = take_flag_file(typed)
    tuned_from = file.values.pop("tuned_from", None) if file and file.is_of_a_run else None
    words = respell_flags([*(file.words(types, typed) if file else []), *typed], switches, counts, reals)
    if file and tuned_from and named_env_id(args_class, words) != file.values["env_id"]:
        tuned_from = None
    chosen = flag_names(typed)
    shipped = None
    if has_tuned_flag(args_class) and is_switched_on("tuned", words):
        words = [word for word in words if word != "--tuned"]
        chosen = flag_names(words)
        shipped = tuned_file(args_class.tuned_for, named_env_id(args_class, words))
        words = [*respell_flags(shipped.words(types, words), switches, counts), *words]
        given = ", ".join(flag(name) for name in shipped.values if name in chosen)
        say(f"Tuned settings: {shipped.path}" + (f", but with your own {given}" if given else ""))
    args = tyro.cli(args_class, args=words)
    if tuned_from := tuned_record(args, shipped) if shipped else tuned_from:
        replaced = {name: default for name, default in tuned_from["defaults"].items() if name not in chosen}
        args = with_flags(args, tuned=True, tuned_from=tuned_from | {"defaults": replaced})
    if file and file.is_of_a_run:
        refuse_foreign_code(args, file.path.parent, named=flag_names(typed))
    if args.eval_only:  # The run's own training flags need not be typed again.
        folder = run_folders(args)[0]
        trained = saved_args(args_class, folder)
        args = tyro.cli(args_class, args=words, default=trained)
        if args.env_id == trained.env_id:
            args = with_trained_options(args, trained, folder, flag_names(words))
        refuse_foreign_code(args, folder, named=flag_names(words))
    return args


def with_trained_options(args: AnyArgs, trained: AnyArgs, folder: Path, typed: Container[str]) -> AnyArgs:
    """For a replay. The options that were typed go over those of the run's evaluations, and these over training's."""
    overridden = args.env_kwargs if "env_kwargs" in typed else {}
    evaluated_with = latest_evaluation(folder).get("eval_env_kwargs", {})
    kept = {name: value for name, value in evaluated_with.items() if name not in overridden}
    env_kwargs = trained.env_kwargs | args.env_kwargs
    return with_flags(args, env_kwargs=env_kwargs, eval_env_kwargs=kept | args.eval_env_kwargs)


def for_evaluation(args: AnyArgs) -> AnyArgs:
    return with_flags(args, env_kwargs=args.env_kwargs | args.eval_env_kwargs) if args.eval_env_kwargs else args


def is_switched_on(name: str, words: list[str]) -> bool:
    mentions = [word for word in words if word in (flag(name), flag(f"no_{name}"))]
    return mentions[-1:] == [flag(name)]


def named_env_id(args_class: type[RunArgs], words: list[str]) -> str:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--env-id", default=getattr(args_class, "env_id", ""))
    return parser.parse_known_args(words)[0].env_id


def has_tuned_flag(args_class: type[RunArgs]) -> bool:
    return args_class.__dataclass_fields__["tuned"] is TUNED_FIELD


def has_config_flag(args_class: type[RunArgs]) -> bool:
    """A script may have a flag of that name for a purpose of its own."""
    return args_class.__dataclass_fields__["config"] is CONFIG_FIELD


def saved_args(args_class: type[AnyArgs], folder: Path, **changes: Any) -> AnyArgs:
    """The flags that the run in this folder was trained with."""
    trained_with = {name: value for name, value in training_flags(folder).items() if name not in NOT_TRAINING}
    saved = {name: tuple(value) if isinstance(value, list) else value for name, value in trained_with.items()}
    unknown = set(saved) - {field.name for field in dataclasses.fields(args_class)}
    require(not unknown, f"{folder} was trained by another script, which has {', '.join(map(flag, sorted(unknown)))}")
    flags: dict[str, Any] = flags_added_since(folder, args_class) | saved | task_as_trained(folder) | changes
    return args_class(**flags)


def with_flags(args: AnyArgs, **changes: Any) -> AnyArgs:
    """A changed copy, which is not checked again."""
    changed = copy.copy(args)
    vars(changed).update(changes)
    return changed


def respell_flags(
    argv: list[str], switches: Container[str] = (), counts: Container[str] = (), reals: Container[str] = ()
) -> list[str]:
    """`--env-id` for `--env_id`, `--no-cuda` for `--cuda False`, `1000` for the count `1e3`, and `0.25` for `1/4`."""
    words: list[str] = []
    for word in argv:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            name = name.replace("_", "-")
            if not equals or not (name in switches or name in counts or (name in reals and is_ratio(value))):
                words.append(name + equals + value)
                continue
            words.append(name)
            word = value
        before = words[-1] if words else ""
        if before in switches and word.lower() == "false":
            words[-1] = "--no-" + before.removeprefix("--")
        elif before in counts and is_whole_power(word):
            words.append(str(Fraction(word)))
        elif before in reals and is_ratio(word):
            words.append(str(float(Fraction(word))))
        elif not (before in switches and word.lower() == "true"):
            words.append(word)
    return words


def is_ratio(word: str) -> bool:
    return bool(re.fullmatch(r"\d{1,20}/[1-9]\d{0,20}", word))


def is_whole_power(word: str) -> bool:
    """True for 1e6 and 2.5e3, and false for 1.5e0."""
    return bool(re.fullmatch(r"\d+\.?\d*[eE]\+?\d\d?", word)) and Fraction(word).denominator == 1
