"""The files that say what a run is: its flags, its code and its spaces. They are checked before it goes on."""

import json
import shlex
import tempfile
from collections.abc import Container
from pathlib import Path
from typing import Any

import jax

from cleanrl_utils.harness.errors import flag, require
from cleanrl_utils.harness.flags import RunArgs, environment_flag_names, training_flag_names
from cleanrl_utils.harness.progress import say
from cleanrl_utils.harness.projects.imports import Module, module_name, own_module
from cleanrl_utils.harness.projects.project import NOTEBOOK, Project
from cleanrl_utils.harness.projects.source import HARNESS_FILES, PACKAGE_INIT, code_hash, python_files
from cleanrl_utils.harness.projects.stored_code import MAIN
from cleanrl_utils.harness.sharing.redaction import REDACTED
from cleanrl_utils.harness.simulators.override import as_opened
from cleanrl_utils.harness.storage.config import EVAL_FLAGS, FORMAT, read, read_config, stored_modules, training_flags
from cleanrl_utils.harness.storage.experiment import parent_has_changed
from cleanrl_utils.harness.storage.files import write_atomically
from cleanrl_utils.harness.storage.older_formats import task_as_trained
from cleanrl_utils.harness.storage.spaces import only_gained_bounds, spaces_to_json

RESERVED = ("script.py", "checkpoints/", "videos/")  # No module can be stored under these names.
ELSEWHERE = "or another --run-dir"


def write_json(path: Path, fields: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(fields, indent=2).encode())


def as_json(args: RunArgs) -> dict[str, Any]:
    return json.loads(json.dumps(vars(args), default=str))


def check_flags(folder: Path, args: RunArgs) -> None:
    """Apart from the budget. An agent may be tested on any environment that it fits."""
    flags = as_json(args)
    free = environment_flag_names(args) if args.eval_only else ["total_timesteps"]
    saved = {name: value for name, value in training_flags(folder).items() if name not in free}
    if args.eval_only:  # What an upload left out may be given again.
        saved = {name: value for name, value in saved.items() if REDACTED not in str(value)}
    parent = read_config(folder).get("parent")
    if parent and not args.eval_only:
        saved["checkpoint"] = parent["checkpoint"]
    changes = ", ".join(f"{flag(name)} {value}" for name, value in saved.items() if flags.get(name) != value)
    require(not changes, f"{folder} was trained with {changes}: use that, {ELSEWHERE}")


def check_code(folder: Path, project: Project, modules: dict[str, Module], only_warn: bool) -> None:
    config = read_config(folder)
    script = folder / "script.py"
    sources = [project.script.source]
    if config["format"] < 3:  # Its script is the file that defined `Args`.
        sources += [module.source for module in modules.values()]
    differences = []
    if script.exists() and code_hash(script.read_bytes()) not in map(code_hash, sources):
        differences.append(f"this script's code differs from {script}")
    for file, record in stored_modules(config).items():
        module = modules.get(file) or (None if only_warn else own_module(module_name(file)))
        if module and code_hash(module.source) != record["hash"]:
            differences.append(f"the code of {module.path} differs from {folder / file}")
    if config["format"] >= 3 and (folder / "checkpoints").exists() and not differences:
        added = sorted(project.script_files() - set(stored_modules(config)))
        differences += [f"{modules[file].path} is no part of the code in {folder}" for file in added]
    for difference in differences:
        require(only_warn, f"{difference}: choose another --run-dir, or {own_command(folder)}")
        say(f"warning: {difference}, which trained the agent")


def own_command(folder: Path) -> str:
    """How to go on with the run's own code."""
    if not (folder / "__main__.py").exists():
        return f"repeat the command with {shlex.quote(str(folder / 'script.py'))} as its script"
    words = ["python", str(folder), "--config", str(folder / "config.json"), "--run-dir", str(folder)]
    return f"go on with that run by: {shlex.join(words)}"


def check_parent(folder: Path, project: Project) -> None:
    if project.script.path.parent.resolve() != folder.resolve():
        message = f"--init-from leads to another agent than the one that {folder} started from"
        fix = f"choose another --run-dir, or {own_command(folder)}"
        require(not parent_has_changed(read_config(folder)), f"{message}: {fix}")


def check_dataset(folder: Path, dataset: dict[str, Any]) -> None:
    config = read_config(folder)
    message = f"{config['flags']['env_id']} holds other data than {folder} was trained on"
    require(
        config.get("dataset", {}).get("hash") == dataset["hash"], f"{message}: restore it, or choose another --run-dir"
    )


def check_spaces(folder: Path, envs: Any) -> None:
    path = folder / "spaces.json"
    message = f"{folder} was trained without the contact forces that its task now shows"
    require(not task_as_trained(folder), f"{message}: choose another --run-dir, or {own_command(folder)}")
    if (opened := as_opened(envs)) and path.exists():
        saved = read(path, json.loads)
        changed = [name for name, space in spaces_to_json(opened).items() if space != saved.get(name)]
        if "observation" in changed and only_gained_bounds(folder, opened):
            changed.remove("observation")
        fix = f"restore it, choose another --run-dir, or {own_command(folder)}"
        require(not changed, f"the environment's {' and '.join(changed)} space differs from {path}: {fix}")


def check_storable(folder: Path, modules: dict[str, Module]) -> None:
    recorded = stored_modules(read_config(folder)) if (folder / "config.json").exists() else {}
    for file, module in modules.items():
        require(not file.startswith(RESERVED), f"a run folder has its own {file.split('/')[0]}: rename {module.path}")
        is_free = file in recorded or not (folder / file).exists()
        require(is_free, f"{folder} has a {file} of its own, where the run would store one: choose another --run-dir")


def describe_anew(folder: Path, args: RunArgs, project: Project, parent: dict[str, Any] | None) -> None:
    """For a run that starts at step 0."""
    script = project.script
    origin = {} if script.path == NOTEBOOK else {"origin": str(script.path)}
    config = {
        "format": FORMAT,
        "device": jax.devices()[0].device_kind,
        "versions": project.versions,
        "flags": as_json(args),
        "training_flags": training_flag_names(args),
        "origin": str(Path.cwd()),
        "script": {"hash": code_hash(script.source), "package": script.package, "command": script.is_command} | origin,
        "modules": stored_modules(read_config(folder)) if (folder / "config.json").exists() else {},
    }
    inputs = {"parent": parent, "dataset": project.dataset}
    write_json(folder / "config.json", config | {name: record for name, record in inputs.items() if record})
    write_atomically(folder / "script.py", script.source)
    write_atomically(folder / "__main__.py", MAIN)


def note_changes(folder: Path, args: RunArgs, project: Project, step: int) -> None:
    """For a run that resumes: what may change, and yet bears on its results."""
    config = read_config(folder)
    now = {name: getattr(args, name) for name in EVAL_FLAGS}
    changes = [change for change in config.get("evaluation_changes", []) if change["step"] < step]
    before = changes[-1] if changes else config["flags"]
    if any((before.get(name) or None) != (value or None) for name, value in now.items()):
        changes.append(now | {"step": step})
    if changes != config.get("evaluation_changes", []):
        write_json(folder / "config.json", config | {"evaluation_changes": changes})
    for name, version in project.versions.items():
        if (earlier := config.get("versions", {}).get(name, version)) != version:
            say(f"warning: this run began with {name} {earlier}, and goes on with {version}")


def store_modules(folder: Path, modules: dict[str, Module], environment_files: Container[str]) -> None:
    """Those that it lacks. A folder of an earlier format gets none, since they may not be the ones that it ran."""
    config = read_config(folder)
    if config["format"] < 3:
        return
    new = {file: module for file, module in modules.items() if file not in config["modules"]}
    check_storable(folder, new)
    for file, module in new.items():
        record = {"hash": code_hash(module.source), "origin": str(module.path)}
        config["modules"][file] = record | {"environment": file in environment_files}
    if new:
        write_json(folder / "config.json", config)
    for file, module in modules.items():
        if not (folder / file).exists():
            write_atomically(folder / file, module.source)


def store_spaces(folder: Path, envs: Any) -> None:
    if (opened := as_opened(envs)) and not (folder / "spaces.json").exists():
        write_json(folder / "spaces.json", spaces_to_json(opened))


def store_harness(folder: Path, step: int) -> None:
    package = folder / "cleanrl_utils"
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
