"""Taking a folder back to the step that its run resumes from. What came later is set aside, and never deleted."""

import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

from cleanrl_utils.harness.progress import say
from cleanrl_utils.harness.storage.config import SET_ASIDE
from cleanrl_utils.harness.storage.events import EVENTS, OWN_EVENTS
from cleanrl_utils.harness.storage.experiment import checkpoint_details

BEST = "checkpoints/best.msgpack"
SAVED_BEST = "checkpoints/best.saved"  # the best up to the latest checkpoint, once a later agent has beaten it


def event_files(folder: Path) -> list[Path]:
    """The harness's own. Those of a script's `SummaryWriter` are never cut."""
    return [path for path in folder.glob(EVENTS) if OWN_EVENTS.fullmatch(path.name)]


def log_sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in event_files(folder)}


def new_aside(folder: Path) -> Path:
    aside = Path(tempfile.mkdtemp(prefix=SET_ASIDE, dir=folder))
    aside.chmod(folder.stat().st_mode)
    return aside


def set_all_aside(folder: Path, output: list[Path]) -> None:
    """For a run that has no checkpoint."""
    if earlier := [path for path in output if path.exists()]:
        aside = new_aside(folder)
        shutil.copy(folder / "config.json", aside)
        for path in earlier:
            path.rename(aside / path.name)
        say(f"warning: there is no checkpoint to resume from, so it starts again. The earlier curves are in {aside}")


def later_files(folder: Path, step: int) -> list[Path]:
    """The agents and videos of evaluations after this step."""
    agents = [*folder.glob(BEST), *folder.glob("checkpoints/step-*.msgpack")]
    videos = [path for path in folder.glob("videos/*.mp4") if path.stem.isdigit() and int(path.stem) > step]
    return [path for path in agents if checkpoint_details(path)["step"] > step] + videos


def rewind(folder: Path, step: int, sizes: dict[str, int]) -> None:
    """`sizes` are those that the event files had at that step."""
    aside = cache(lambda: new_aside(folder))
    for name, size in sizes.items():
        if not (folder / name).exists() or (folder / name).stat().st_size < size:
            say(f"warning: {folder / name} has been cut or deleted, so the curves will have a gap")
    for path in event_files(folder):
        size = sizes.get(path.name, 0)
        if path.stat().st_size > size:
            with open(path, "rb") as whole, open(aside() / path.name, "wb") as tail:
                whole.seek(size)
                shutil.copyfileobj(whole, tail)
            os.truncate(path, size)
    for path in later_files(folder, step):
        (aside() / path.parent.name).mkdir(exist_ok=True)
        path.rename(aside() / path.relative_to(folder))
    if (folder / SAVED_BEST).exists() and not (folder / BEST).exists():
        (folder / SAVED_BEST).rename(folder / BEST)
    (folder / SAVED_BEST).unlink(missing_ok=True)
    if aside.cache_info().currsize:
        say(f"What the run wrote after step {step} is set aside in {aside()}")
