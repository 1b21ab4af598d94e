"""The files that say what a run is: its config, its code and its spaces. They are checked before it goes on."""

import shlex
import tempfile
from pathlib import Path
from typing import Any

from cleanrl_utils.harness.storage.args import RunArgs, as_json, environment_flag_names, training_flag_names
from cleanrl_utils.harness.storage.experiment import Experiment, read_config, read_experiment, write_config
from cleanrl_utils.harness.storage.older_formats import FORMAT, script_hash_as_stored
from cleanrl_utils.harness.storage.paths import write_atomically
from cleanrl_utils.harness.storage.project import Project
from cleanrl_utils.harness.storage.redaction import REDACTED
from cleanrl_utils.harness.storage.source import HARNESS_FILES, NOTEBOOK, PACKAGE_INIT, code_hash, python_files
from cleanrl_utils.harness.storage.stored_code import MAIN
from cleanrl_utils.harness.system.console import say
from cleanrl_utils.harness.system.errors import flag, require
from cleanrl_utils.harness.system.modules import module_name, own_module

RESERVED = ("script.py", "checkpoints/", "videos/")  # No module can be stored under these names.


def new_config(args: RunArgs, project: Project) -> dict[str, Any]:
    script = project.script
    origin = {} if script.path == NOTEBOOK else {"origin": str(script.path)}
    return {
        "format": FORMAT,
        "versions": project.versions,
        "flags": as_json(args),
        "training_flags": training_flag_names(args),
        "origin": str(Path.cwd()),
        "script": {"hash": code_hash(script.source), "package": script.package, "command": script.is_command} | origin,
        "modules": {},
    }


def own_command(folder: Path) -> str:
    """The two ways out for a run that cannot go on in this folder."""
    words = ["python", str(folder), "--config", str(folder / "config.json"), "--run-dir", str(folder)]
    if (folder / "__main__.py").exists():
        return f"choose another --run-dir, or go on with that run by: {shlex.join(words)}"
    return (
        f"choose another --run-dir, or repeat the command with {shlex.quote(str(folder / 'script.py'))} as its script"
    )


def check_experiment(folder: Path, config: dict[str, Any], args: RunArgs, project: Project) -> None:
    """Compare the folder's experiment with its `config` as this process would write it.

    A resume may change only the budget. A replay may change the environment, and is only warned of other code.
    """
    then = read_experiment(folder)
    files = [*config["modules"], *project.script_files] if then.is_complete else []
    modules = {file: x for file in files if (x := project.modules.get(file) or own_module(module_name(file)))}
    hashes = [code_hash(module.source) for module in project.modules.values()]
    config["script"]["hash"] = script_hash_as_stored(config, code_hash(project.script.source), hashes)
    config["modules"] |= {file: {"hash": code_hash(module.source)} for file, module in modules.items()}
    names = then.differences(Experiment.of(config | {"flags": as_json(args)}))

    free = ["total_timesteps"]
    if args.eval_only:  # What an upload left out may be given again.
        free = [
            "checkpoint",
            *environment_flag_names(args),
            *(x for x in names if REDACTED in str(then.settings.get(x))),
        ]
    flags = [f"{flag(name)} {then.settings[name]}" for name in names if name in config["flags"] and name not in free]
    require(not flags, f"{folder} was trained with {', '.join(flags)}: use that, or another --run-dir")
    changes = {file: f"the code of {module.path} differs from {folder / file}" for file, module in modules.items()}
    changes["script"] = f"this script's code differs from {folder / 'script.py'}"
    if not (args.eval_only or project.script.is_in(folder)):
        changes["parent"] = f"--init-from leads to another agent than the one that {folder} started from"
    if not args.eval_only:
        message = f"{args.env_id} holds other data than {folder} was trained on"
        require(args.env_id not in names, f"{message}: restore it, or choose another --run-dir")
    for change in filter(None, map(changes.get, names)):
        require(args.eval_only, f"{change}: {own_command(folder)}")
        say(f"warning: {change}, which trained the agent")


def check_storable(folder: Path, config: dict[str, Any], project: Project) -> None:
    for file, module in project.modules.items():
        require(not file.startswith(RESERVED), f"a run folder has its own {file.split('/')[0]}: rename {module.path}")
        is_free = file in config["modules"] or not (folder / file).exists()
        require(is_free, f"{folder} has a {file} of its own, where the run would store one: choose another --run-dir")


def store_modules(folder: Path, project: Project, config: dict[str, Any] | None = None) -> None:
    """Those that it lacks, with any new config. A folder that began with none gets none: it may have run others."""
    is_new = config is not None
    config = config or read_config(folder)
    modules = project.modules if Experiment.of(config).is_complete else {}
    if is_new or modules.keys() - config["modules"]:
        check_storable(folder, config, project)
        for file, module in modules.items():
            record = {"hash": code_hash(module.source), "origin": str(module.path)}
            config["modules"].setdefault(
                file, record | {"environment": file in project.env_files - project.script_files}
            )
        write_config(folder, config)
    for file, module in modules.items():
        if not (folder / file).exists():
            write_atomically(folder / file, module.source)


def store_harness(folder: Path, step: int) -> None:
    package = folder / "cleanrl_utils"
    write_atomically(folder / "__main__.py", MAIN)
    if python_files(package / "harness") == HARNESS_FILES:
        return
    write_atomically(package / "__init__.py", PACKAGE_INIT)
    if (package / "harness").exists():
        earlier = Path(tempfile.mkdtemp(prefix=f"until-step-{step}-", dir=package))
        (package / "harness").rename(earlier / "harness")
        say(f"The harness has changed since this run began. The earlier one is kept in {earlier}")
    for name, source in HARNESS_FILES.items():
        (package / "partial" / name).parent.mkdir(parents=True, exist_ok=True)
        (package / "partial" / name).write_bytes(source)
    (package / "partial").rename(package / "harness")
