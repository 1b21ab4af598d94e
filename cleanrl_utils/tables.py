"""Write Markdown and CSV in which names stay text."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any


def escape(text: str) -> str:
    """`text` as Markdown that shows just that text, on one line."""
    text = re.sub(r"[\\`*\[\]|]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"[&<>$~]", lambda match: f"&#{ord(match[0])};", text)


def cell_text(cell: Any) -> str:
    """A plain path goes in a code span, from which it can be copied without escapes."""
    return f"`{cell}`" if isinstance(cell, Path) and re.fullmatch(r"[\w./-]+", str(cell)) else escape(str(cell))


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *([cell_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    def defuse(cell: Any) -> Any:  # or a spreadsheet would run it as a formula
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell

    with open(path, "w", newline="", encoding="utf-8", errors="replace") as file:
        csv.writer(file).writerows([header, *([defuse(cell) for cell in row] for row in rows)])
