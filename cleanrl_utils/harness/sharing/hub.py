"""Run folders on the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cleanrl_utils.harness.errors import UserError, import_extra

HUB = "hf://"


@contextmanager
def hub_library(doing: str) -> Iterator[Any]:
    """`huggingface_hub`. Within this, its errors end in a message."""
    library = import_extra("huggingface_hub", "hub", "huggingface_hub")
    try:
        yield library
    except UserError:
        raise
    except Exception as error:  # It has many kinds, which change with its HTTP client.
        raise UserError(f"cannot {doing}: {' '.join(str(error).split())}") from error


def locate_run(place: str, patterns: list[str] | None = None) -> Path:
    """A run's folder. For hf://owner/name, the files that match these patterns are downloaded, or else all."""
    if not place.startswith(HUB):
        return Path(place)
    with hub_library(f"fetch {place}") as library:
        return Path(library.snapshot_download(place.removeprefix(HUB).rstrip("/"), allow_patterns=patterns))
