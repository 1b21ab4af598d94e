"""Minari's data sets on this machine: where one is, fetching it, and the hash of its content. It needs no JAX."""

import json
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from cleanrl_utils.harness.errors import UserError, import_extra, require

PREFIX = "minari/"
TASK_FLAGS = "cleanrl_task"  # in the metadata of a data set that we recorded: the flags that open its environment
DOWNLOADING = ".downloading"  # in a data set's folder, until all of it has arrived
MEANINGFUL_METADATA = ("observation_space", "action_space", "env_spec", "eval_env_spec", TASK_FLAGS, "total_episodes")


def is_dataset(env_id: str) -> bool:
    return env_id.startswith(PREFIX)


def library() -> Any:
    return import_extra("minari", "minari", "'minari[hdf5,hf]'")


def dataset_folder(dataset_id: str) -> Path:
    """For an id without `PREFIX`. It need not exist."""
    try:
        library().dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        form = "write it like mine/medium-v0, with letters, digits, - and _, and a version at its end"
        raise UserError(f"{dataset_id!r} is not the id of a Minari data set: {form}") from None
    return library().storage.get_dataset_path(dataset_id)


def fetch(env_id: str) -> Path:
    """The folder of the data set that `--env-id` names. One that is not here is downloaded, by one process alone."""
    fix = "name one as minari/DATASET. python -m cleanrl_utils.record makes one from a trained agent"
    require(is_dataset(env_id), f"this script learns from a data set, and {env_id} is none: {fix}")
    dataset_id = env_id.removeprefix(PREFIX)
    folder = dataset_folder(dataset_id)
    if not is_whole(folder):
        import filelock  # only now, since the launcher and the plotter import this module

        with filelock.FileLock(library().storage.get_dataset_path() / ".download.lock"):
            if not is_whole(folder):
                download(dataset_id, folder)
    return folder


def is_whole(folder: Path) -> bool:
    return (folder / "data").exists() and not (folder / DOWNLOADING).exists()


def download(dataset_id: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / DOWNLOADING).touch()
    try:
        library().download_dataset(dataset_id, force_download=True)  # or it would skip a folder that exists
        (folder / DOWNLOADING).unlink()
    except Exception as error:  # Each of Minari's remotes has errors of its own.
        cause = str(error).strip().partition("\n")[0]
        here = ", ".join(name for name in library().list_local_datasets() if name != dataset_id) or "none"
        message = f"{folder.parent} has no whole {folder.name}, and it cannot be downloaded: {cause}"
        raise UserError(f"{message}\nThe data sets here: {here}") from error
    finally:
        if not (folder / "data").exists():  # Its name stays free.
            (folder / DOWNLOADING).unlink(missing_ok=True)
            with suppress(OSError):
                os.removedirs(folder)


def read_metadata(folder: Path) -> dict[str, Any]:
    path = folder / "data/metadata.json"
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{folder} is no whole Minari data set: {error}") from error


def content_hash(folder: Path) -> str:
    """Of its episodes, its spaces and its environment. Its name and its description do not count."""
    metadata = read_metadata(folder)
    files = sorted(path for path in (folder / "data").rglob("[!.]*") if path.is_file() and path.suffix != ".json")
    parts = [file_hash(path, path.stat().st_ctime_ns, path.stat().st_size) for path in files]
    return xxhash.xxh3_64_hexdigest(json.dumps([parts, *map(metadata.get, MEANINGFUL_METADATA)]).encode())[:8]


@cache
def file_hash(path: Path, *version: int) -> str:
    """A launch asks once for each of its runs, so the answer is kept while the file's `version` stays."""
    digest = xxhash.xxh3_64()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def dataset_has_changed(config: dict[str, Any]) -> bool:
    """Whether a run's `--env-id` now leads to other data. A data set that is gone is not asked."""
    with suppress(UserError):
        if "dataset" in config:
            folder = dataset_folder(config["flags"]["env_id"].removeprefix(PREFIX))
            return content_hash(folder) != config["dataset"]["hash"]
    return False
