"""The docs' tables of flags, from the source of each script's `Args`."""

import re
from pathlib import Path

SCRIPTS = Path(__file__).parents[1] / "cleanrl"
FIELD = re.compile(r"^    (\w+): .+? = (.+?)  # (.+)$", re.MULTILINE)
PLAIN = {"True": "on", "False": "off", "None": "none", "Path(__file__).stem": "the script's name"}


def fields(script: str) -> dict[str, tuple[str, str]]:
    """Flag -> its default and its help."""
    source = (SCRIPTS / f"{script}.py").read_text("utf-8").partition("class Args")[2].partition("    def ")[0]
    return {
        f"`--{name.replace('_', '-')}`": (
            "none" if "default_factory" in default else PLAIN.get(default, default.strip('"').replace("_000", ",000")),
            meaning,
        )
        for name, default, meaning in FIELD.findall(source)
    }


def common() -> dict[str, tuple[str, str]]:
    """The flags that all scripts have, with one default."""
    everywhere = [fields(path.stem) for path in SCRIPTS.glob("[!_]*.py")]
    return {k: v for k, v in fields("ppo").items() if all(other.get(k, "?")[0] == v[0] for other in everywhere)}


def flags(*scripts: str) -> str:
    """A column of defaults for each script, or with none, the common flags. A dash is a flag that a script lacks."""
    shared = common()
    columns = {f"`{s}.py`": {k: v for k, v in fields(s).items() if k not in shared} for s in scripts}
    columns = columns if len(scripts) > 1 else {"Default": next(iter(columns.values()), shared)}
    rows = [["Flag", *columns, "Meaning"], ["---"] * (len(columns) + 2)]
    for flag in dict.fromkeys(flag for column in columns.values() for flag in column):
        meaning = next(column[flag][1] for column in columns.values() if flag in column)
        rows.append([flag, *(column.get(flag, "-")[0] for column in columns.values()), meaning])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
