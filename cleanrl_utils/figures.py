"""Draw lines with their intervals, as PNG and PDF."""

import math
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from cleanrl_utils.stats import Estimate

# Okabe and Ito's colours for colour-blind readers, without their yellow. Dashes tell the lines apart in grey, too.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
DASHES = ["-", "--", "-.", ":"]
STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,  # A name with $ in it stays text.
    "text.usetex": False,
    "pdf.fonttype": 42,  # Many publishers refuse the default Type 3 fonts.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}


class Line(NamedTuple):
    number: int  # the experiment's, which decides the look of its lines in every figure
    label: str
    x: np.ndarray
    y: Estimate


@matplotlib.rc_context(STYLE)
def draw(lines: list[Line], title: str, x_label: str, y_label: str, stem: Path) -> None:
    labels = [textwrap.fill(line.label, 64) for line in lines]
    columns = max(1, min(len(lines), 68 // (max(map(len, labels)) + 7)))
    rows = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
    figure = Figure((5, 3 + 0.2 * max(rows - 4, 0)), dpi=100, layout="constrained")
    axes, handles = figure.subplots(), []
    for number, _, x, y in lines:
        colour, dashes = COLOURS[number % len(COLOURS)], DASHES[number % len(DASHES)]
        handles += axes.plot(x, y.value, color=colour, linestyle=dashes, marker="o" if x[0] == x[-1] else "")
        if y.low is not None:
            axes.fill_between(x, y.low, y.high, color=colour, alpha=0.2, linewidth=0)
    axes.set(title=textwrap.fill(title, 52), xlabel=x_label, ylabel=textwrap.fill(y_label, 28))
    if x_label == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, borderpad=0)
    figure.savefig(f"{stem}.png")
    figure.savefig(f"{stem}.pdf", metadata={"CreationDate": None})
