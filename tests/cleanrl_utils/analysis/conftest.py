import pytest
from logs import add_run, read_csv
from markdown_it import MarkdownIt

from cleanrl_utils import plot


@pytest.fixture
def add(tmp_path):
    """Adds a run for each score, with seeds that count up, in an environment for each letter. Returns the last."""

    def add(*scores, seed=1, envs="A", **flags):
        seeds = list(enumerate(scores, seed))
        return [add_run(tmp_path, score, seed, env_id, **flags) for env_id in envs for seed, score in seeds][-1]

    return add


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Runs the plotter, by default without figures, and returns the text that results.md shows."""
    monkeypatch.chdir(tmp_path)

    def compare(flags="", folder=""):
        plot.main(f"{tmp_path}/runs {folder} --out out --formats {flags}".split())
        markdown = MarkdownIt("commonmark").enable(["table", "strikethrough"])
        blocks = markdown.parse((tmp_path / "out/results.md").read_text())
        tokens = [token for block in blocks for token in block.children or []]
        assert {token.type for token in tokens} == {"text"}
        return "\n".join(token.content for token in tokens)

    return compare


@pytest.fixture
def results():
    """The numbers in these columns of results.csv, by experiment, to four decimals."""

    def results(columns, env_id="A"):
        rows = [row for row in read_csv("out/results.csv") if row["environment"] == env_id]
        return {
            row["experiment"]: [row[name] and round(float(row[name]), 4) for name in columns.split()] for row in rows
        }

    return results
