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


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def table_of_markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table whose cells are Markdown already."""
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return table_of_markdown(header, ([cell_text(cell) for cell in row] for row in rows))


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    def defuse(cell: Any) -> Any:  # or a spreadsheet would run it as a formula
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell

    with open(path, "w", newline="", encoding="utf-8", errors="replace") as file:
        csv.writer(file).writerows([header, *([defuse(cell) for cell in row] for row in rows)])
