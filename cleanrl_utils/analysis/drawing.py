"""Draw lines with their intervals, in one panel or in a grid of them."""

import math
import textwrap
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from cleanrl_utils.analysis.stats import Estimate
from cleanrl_utils.fonts import families_for

# Okabe and Ito's colours for colour-blind readers, without their yellow. Dashes tell the lines apart in grey, too.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
DASHES = ["-", "--", "-.", ":"]
STYLE: Any = {
    "axes.titlesize": "medium",
    "figure.labelsize": "medium",
    "text.parse_math": False,  # A name with $ in it stays text.
    "text.usetex": False,
    "pdf.fonttype": 42,  # Many publishers refuse the default Type 3 fonts.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}
UNDATED: dict[str, Any] = {"png": {}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}  # each format's metadata
PAGE_WIDTH = 6.75  # inches across both columns of a paper


class Line(NamedTuple):
    number: int  # the experiment's, which decides the look of its lines in every figure
    label: str
    x: np.ndarray
    y: Estimate


class Panel(NamedTuple):
    title: str
    lines: list[Line]


class Bars(NamedTuple):
    """Asks for points with error bars, instead of curves with bands."""

    ticks: list[str]  # the names of x = 0, 1, ..., if x is no quantity
    logarithmic: bool = False
    joined: bool = True


class Look(NamedTuple):
    size: tuple[float, float] | None = None  # in inches. By default it suits the panels and the legend.
    font_size: float = 9
    dpi: float = 100
    formats: tuple[str, ...] = ("png", "pdf")

    def letters(self, inches: float) -> int:
        """How many fit in a row."""
        return max(8, int(inches * 122 / self.font_size))


USUAL = Look()


def pen(line: Line) -> dict[str, Any]:
    return {"color": COLOURS[line.number % len(COLOURS)], "linestyle": DASHES[line.number % len(DASHES)]}


def add_bands(axes: Axes, lines: list[Line]) -> list[Any]:
    handles: list[Any] = []
    for line in lines:
        handles += axes.plot(line.x, line.y.value, marker="o" if line.x[0] == line.x[-1] else "", **pen(line))
    low, high = axes.get_ylim()
    alpha = 0.2 if len(lines) <= 3 else 0.1
    for line in lines:
        if line.y.low is not None:
            axes.fill_between(line.x, line.y.low, line.y.high, color=pen(line)["color"], alpha=alpha, linewidth=0)
    bottom, top = axes.get_ylim()
    margin = 0.25 * (high - low)  # The band of two or three seeds can be so wide that it would flatten the curves.
    axes.set_ylim(max(bottom, low - margin), min(top, high + margin))
    return handles


def add_bars(axes: Axes, lines: list[Line], bars: Bars, room: int) -> list[Any]:
    """`room` is the number of letters that fit along the axis."""
    handles = []
    for i, line in enumerate(lines):
        x = line.x.astype(float)
        if bars.ticks:  # Bars at the same tick would hide each other.
            x += 0.3 * (i - (len(lines) - 1) / 2) / len(lines) if bars.joined else np.linspace(-0.2, 0.2, len(x))
        errors = None if line.y.low is None else [line.y.value - line.y.low, line.y.high - line.y.value]
        style = pen(line) if bars.joined else pen(line) | {"linestyle": ""}
        drawn = axes.errorbar(x, line.y.value, errors, marker="o", markersize=3, elinewidth=0.8, **style)
        handles.append(drawn.lines[0])
    if bars.logarithmic:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    if bars.ticks:
        crowded = len(bars.ticks) * (max(map(len, bars.ticks)) + 1) > room
        slant: dict[str, Any] = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
        axes.set_xticks(range(len(bars.ticks)), [textwrap.fill(tick, 20) for tick in bars.ticks], **slant)
        axes.set_xlim(-0.4, len(bars.ticks) - 0.6)
    return handles


def column_count(panels: int, size: tuple[float, float] | None) -> int:
    """The number that gives the largest panels of a pleasant shape, or without a size, even rows of up to four."""
    if size is None:
        return math.ceil(panels / math.ceil(panels / 4))
    width, height = size
    return max(range(1, panels + 1), key=lambda count: min(width / count / 1.4, height / math.ceil(panels / count)))


def compose(panels: list[Panel], x_label: str, y_label: str, look: Look, bars: Bars | None) -> Figure:
    columns = column_count(len(panels), look.size)
    rows = math.ceil(len(panels) / columns)
    width, height = look.size or ((5, 3) if len(panels) == 1 else (PAGE_WIDTH, 0.9 + 1.6 * rows))
    names = {line.label: textwrap.fill(line.label, look.letters(width) - 6) for p in panels for line in p.lines}
    legend_columns = max(1, min(len(names), look.letters(width) // (max(map(len, names.values())) + 7)))
    legend_rows = math.ceil(sum(name.count("\n") + 1 for name in names.values()) / legend_columns)
    legend_height = 0 if look.size else look.font_size / 45 * max(legend_rows - 3, 0)
    figure = Figure((width, height + legend_height), dpi=look.dpi, layout="constrained")

    # The legend belongs to the outer figure, or it would lie on top of the label that the panels share.
    inner = figure.add_subfigure(figure.add_gridspec()[0])
    handles: dict[tuple[int, str], Any] = {}
    for place, panel in enumerate(panels, 1):
        axes = inner.add_subplot(rows, columns, place)
        room = look.letters(0.8 * width / columns)
        drawn = add_bars(axes, panel.lines, bars, room) if bars else add_bands(axes, panel.lines)
        handles |= {(line.number, names[line.label]): handle for line, handle in zip(panel.lines, drawn, strict=True)}
        axes.set_title(textwrap.fill(panel.title, room))
        if not bars and np.nanmax(panel.lines[0].x) >= 10_000:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    y_label = textwrap.fill(y_label, look.letters(0.7 * height))
    if len(panels) == 1:
        axes.set(xlabel=x_label, ylabel=y_label)
    else:
        inner.supxlabel(x_label)
        inner.supylabel(y_label)
    keys = sorted(handles)
    legend: dict[str, Any] = {"loc": "outside lower center", "ncols": legend_columns, "frameon": False, "borderpad": 0}
    figure.legend([handles[key] for key in keys], [name for _, name in keys], **legend)
    return figure


def draw_panels(
    panels: list[Panel], x_label: str, y_label: str, stem: Path, look: Look = USUAL, bars: Bars | None = None
) -> set[str]:
    """Write the figure in each format. Return the characters that no font on this machine has."""
    if not look.formats:
        return set()
    texts = [x_label, y_label, *(bars.ticks if bars else [])]
    for panel in panels:
        texts += [panel.title, *(line.label for line in panel.lines)]
    families, missing = families_for("".join(texts))
    style = STYLE | {"font.size": look.font_size, "font.family": families, "lines.linewidth": look.font_size / 6}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = compose(panels, x_label, y_label, look, bars)
        for extension in look.formats:
            figure.savefig(f"{stem}.{extension}", metadata=UNDATED[extension])
            figure.set_layout_engine("none")  # The layout takes most of the time, and is the same for all formats.
    return missing


def draw(lines: list[Line], title: str, x_label: str, y_label: str, stem: Path) -> None:
    draw_panels([Panel(title, lines)], x_label, y_label, stem)
