"""The flags of every run, and reading a command line into a script's `Args`."""

import copy
import dataclasses
import inspect
import json
import linecache
import math
import os
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

import tyro

from cleanrl_utils.harness.cells import cell_as_script
from cleanrl_utils.harness.checks import check_range, check_sizes
from cleanrl_utils.harness.config import training_flags
from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.places import run_folders
from cleanrl_utils.harness.spelling import flag, respell_flags

JsonObject = Annotated[
    dict[str, Any],
    tyro.constructors.PrimitiveConstructorSpec(1, "JSON", lambda words: json.loads(words[0]), bool, lambda d: [str(d)]),
]
MAY_CHANGE = re.compile(  # the flags that do not shape training
    "num_seeds|exp_name|run_dir|save_model|checkpoint|checkpoint_interval|keep_checkpoints|eval_.*|log_info"
    "|capture_video|track|wandb_.*|upload_model|hf_entity|cuda|deterministic"
)
NOTEBOOK = Path("notebook")
MAX_SEEDS = 1024


class ScriptFile(NamedTuple):
    path: Path
    source: bytes


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunArgs:
    """The flags of every run. A script's `Args` adds those of its method, and may give these other defaults."""

    env_id: str
    env_kwargs: JsonObject = dataclasses.field(default_factory=dict, hash=False)  # passed on to the environment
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
    eval_max_steps: int = 27_000  # a test episode is cut off after this many steps
    eval_seed: int = 0  # with --eval-only, any other plays episodes that no evaluation in training has met
    eval_greedy: bool = False  # evaluate the likeliest or best action, with no chance
    eval_only: bool = False  # evaluate the checkpoint in --run-dir, and do not train
    eval_out: str | None = None  # with --eval-only, write each episode's return to this new CSV file
    capture_video: bool = False  # film one episode of each evaluation
    track: bool = False  # mirror the logs to Weights & Biases
    wandb_project_name: str = "cleanRL"  # the Weights & Biases project
    wandb_entity: str | None = None  # the Weights & Biases team
    upload_model: bool = False  # publish the finished run on the Hugging Face Hub
    hf_entity: str = ""  # the user or organisation there; if empty, the token's own
    cuda: bool = True  # use a GPU if JAX finds one
    deterministic: bool = True  # use reproducible GPU kernels; also spelt --torch-deterministic

    script: ClassVar[ScriptFile] = ScriptFile(Path(__file__), b"")

    def __init_subclass__(cls) -> None:
        """Read the script that defines `Args` now, since it may be edited while it runs."""
        if cls.script.path == Path(__file__):
            name = inspect.stack(0)[1].filename
            if os.path.isfile(name):
                cls.script = ScriptFile(Path(name), Path(name).read_bytes())
            else:  # A notebook keeps the text of its cells where tracebacks find it.
                cls.script = ScriptFile(NOTEBOOK, cell_as_script(linecache.getlines(name)))

    def __post_init__(self) -> None:
        object.__setattr__(self, "exp_name", self.exp_name or self.script.path.stem)
        check_range(self, 1, MAX_SEEDS, "num_seeds")
        check_range(self, 0, 2**32 - self.num_seeds, "seed")
        check_range(self, 0, math.inf, "checkpoint_interval", "eval_episodes", "eval_frequency")
        check_range(self, 1, math.inf, "eval_max_steps")
        check_sizes(self)
        require(isinstance(self.env_kwargs, dict), "--env-kwargs takes a JSON object, in braces")
        needs_episodes = self.capture_video or self.eval_only
        require(self.eval_episodes or not needs_episodes, "--eval-episodes 0 leaves none to show")
        require(re.fullmatch("latest|best|[0-9]+", str(self.checkpoint)), "--checkpoint takes latest, best or a step")
        takes_one = self.eval_only or self.init_from
        require(self.checkpoint == "latest" or takes_one, "--checkpoint goes with --eval-only or --init-from")
        check_range(self, 0, 2**32 - 1, "eval_seed")
        require(self.eval_only or not (self.eval_out or self.eval_seed), "--eval-out and --eval-seed need --eval-only")
        require(self.save_model or not self.upload_model, "--upload-model needs --save-model")
        require(not (self.eval_only and self.upload_model), "--upload-model goes with the training command")
        keeps_some = self.save_model and self.eval_episodes
        require(keeps_some or not self.keep_checkpoints, "--keep-checkpoints needs --save-model and --eval-episodes")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskArgs(RunArgs):
    """The flags of every run, for a script that takes environments of any library."""

    env_backend: Literal["auto", "envpool", "gymnasium", "subprocess", "jax"] = "auto"  # auto chooses by the id
    env_wrappers: tuple[str, ...] = ()  # from a Gymnasium environment to another, as my_module:wrap, innermost first


AnyArgs = TypeVar("AnyArgs", bound=RunArgs)


def parse_flags(args_class: type[AnyArgs], argv: list[str]) -> AnyArgs:
    """tyro's parser, taught CleanRL's spellings: `--cuda False`, `1e6` and `--torch-deterministic`."""
    fields = dataclasses.fields(args_class)
    switches = {flag(field.name) for field in fields if field.type is bool}
    counts = {flag(field.name) for field in fields if field.type is int}
    words = [re.sub(r"^(--(no[-_])?)torch[-_]", r"\1", word) for word in argv]
    words = respell_flags(words, switches, counts)
    args = tyro.cli(args_class, args=words)
    if args.eval_only:  # The run's own training flags need not be typed again.
        args = tyro.cli(args_class, args=words, default=saved_args(args_class, run_folders(args)[0]))
    return args


def saved_args(args_class: type[AnyArgs], folder: Path, **changes: Any) -> AnyArgs:
    """The flags that the run in this folder was trained with."""
    saved = {name: tuple(value) if isinstance(value, list) else value for name, value in training_flags(folder).items()}
    unknown = set(saved) - {field.name for field in dataclasses.fields(args_class)}
    require(not unknown, f"{folder} was trained by another script, which has {', '.join(map(flag, sorted(unknown)))}")
    flags: dict[str, Any] = saved | changes
    return args_class(**flags)


def with_flags(args: AnyArgs, **changes: Any) -> AnyArgs:
    """A changed copy, which is not checked again."""
    changed = copy.copy(args)
    vars(changed).update(changes)
    return changed
