import csv
from functools import partial

import pytest
from logs import add_run
from markdown_it import MarkdownIt

from cleanrl_utils import plot


@pytest.fixture
def add(tmp_path):
    return partial(add_run, tmp_path)


@pytest.fixture
def compare(tmp_path):
    """Runs the plotter, and returns results.csv by (environment, experiment), and the text that results.md shows."""

    def compare(*flags, formats=()):
        plot.main([str(tmp_path / "runs"), *map(str, flags), "--out", str(tmp_path / "out"), "--formats", *formats])
        with open(tmp_path / "out/results.csv", newline="", encoding="utf-8") as file:
            rows = {(row["environment"], row["experiment"]): row for row in csv.DictReader(file)}
        blocks = (
            MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse((tmp_path / "out/results.md").read_text())
        )
        tokens = [token for block in blocks for token in block.children or []]
        assert {token.type for token in tokens} <= {"text", "code_inline"}
        return rows, "\n".join(token.content for token in tokens)

    return compare
