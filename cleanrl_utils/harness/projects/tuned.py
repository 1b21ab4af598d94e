"""The settings that `--tuned` takes: a file of flags for each script and task, in cleanrl/tuned."""

import importlib.util
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any

from cleanrl_utils.harness.errors import require
from cleanrl_utils.harness.projects.flag_files import FlagFile, read_flag_file
from cleanrl_utils.harness.storage.experiment import digest


def tuned_files(script: str) -> dict[str, Path]:
    """By the ids of their tasks."""
    package = importlib.util.find_spec("cleanrl")
    folders = [Path(place, "tuned") for place in (package and package.submodule_search_locations) or []]
    folders = [folder for folder in [Path(__file__).parents[3] / "cleanrl/tuned", *folders] if folder.is_dir()]
    require(folders, "--tuned reads files of the package cleanrl-jax: install that, or pass such a file to --config")
    if not script:
        scripts = ", ".join(f"{folder.name}.py" for folder in sorted(folders[0].iterdir()) if folder.is_dir())
        require(script, f"this script has no tuned settings. These have, and so do copies of them: {scripts}")
    own = folders[0] / script
    return {path.relative_to(own).with_suffix("").as_posix(): path for path in sorted(own.rglob("*.yaml"))}


def tuned_file(script: str, env_id: str) -> FlagFile:
    files = tuned_files(script)
    require(env_id in files, f"{script}.py has no tuned settings for {env_id}. It has them for {', '.join(files)}")
    return read_flag_file(files[env_id])


def tuned_record(args: Any, file: FlagFile) -> dict[str, Any]:
    """Which file it was, and the defaults that it replaced. By these, runs on different tasks are one experiment."""
    defaults = {field.name: default_of(field) for field in fields(args) if field.name in file.values}
    return {"script": args.tuned_for, "file": digest(file.values), "defaults": defaults}


def default_of(field: Field) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def tuned_has_changed(config: dict[str, Any]) -> bool:
    """Whether the file that a run took is no longer what it was."""
    record = config["flags"].get("tuned_from")
    if not record:
        return False
    path = tuned_files(record["script"]).get(config["flags"]["env_id"])
    return path is None or digest(read_flag_file(path).values) != record["file"]
