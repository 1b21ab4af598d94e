"""Draw lines with their intervals, in one panel or in a grid of them."""

import math
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from cleanrl_utils.analysis.stats import Estimate, Series

# Okabe and Ito's colours for colour-blind readers, without their yellow. Dashes tell the lines apart in grey, too.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
DASHES = ["-", "--", "-.", ":"]
RC_PARAMS: Any = {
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
FALLBACK_FONTS = [  # Matplotlib tries these in turn for a character that its own font lacks.
    "Noto Sans",
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "Droid Sans Fallback",
    "Arial Unicode MS",
    "Hiragino Sans",
    "Microsoft YaHei",
    "Malgun Gothic",
    "STIXGeneral",
]
METADATA: dict[str, Any] = {"png": {}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}  # no date, so files repeat
PAGE_WIDTH = 6.75  # inches across both columns of a paper

Format = Literal["png", "pdf", "svg"]


class Line(NamedTuple):
    number: int  # the experiment's, which decides the colour and dashes of its lines in every figure
    label: str
    x: np.ndarray
    y: Estimate
    seeds: Sequence[Series] = ()  # single runs, drawn faintly behind it


class Panel(NamedTuple):
    title: str
    lines: list[Line]


class ErrorBars(NamedTuple):
    """Asks for points with error bars, instead of curves with bands."""

    ticks: list[str]  # the names of x = 0, 1, ..., if x is no quantity
    logarithmic: bool = False
    joined: bool = True


class Style(NamedTuple):
    size: tuple[float, float] | None = None  # in inches. By default it suits the panels and the legend.
    font_size: float = 9
    dpi: float = 100
    formats: tuple[Format, ...] = ("png",)

    def letters(self, inches: float) -> int:
        """How many letters fit in a row of this length."""
        return max(8, int(inches * 122 / self.font_size))


def line_style(line: Line) -> dict[str, Any]:
    return {"color": COLOURS[line.number % len(COLOURS)], "linestyle": DASHES[line.number % len(DASHES)]}


def marker(x: np.ndarray) -> str:
    """A curve of one point would be invisible without it."""
    return "o" if x[0] == x[-1] else ""


def add_seeds(axes: Axes, line: Line) -> None:
    width = matplotlib.rcParams["lines.linewidth"] / 2
    for seed in line.seeds:
        axes.plot(seed.x, seed.y, marker=marker(seed.x), markersize=3, linewidth=width, alpha=0.35, **line_style(line))


def add_bands(axes: Axes, lines: list[Line]) -> list[Any]:
    for line in lines:
        add_seeds(axes, line)
    handles: list[Any] = []
    for line in lines:
        handles += axes.plot(line.x, line.y.value, marker=marker(line.x), **line_style(line))
    low, high = axes.get_ylim()
    alpha = 0.2 if len(lines) <= 3 else 0.1
    for line in lines:
        if line.y.low is not None:
            axes.fill_between(
                line.x, line.y.low, line.y.high, color=line_style(line)["color"], alpha=alpha, linewidth=0
            )
    bottom, top = axes.get_ylim()
    margin = 0.25 * (high - low)  # The band of two or three seeds can be so wide that it would flatten the curves.
    axes.set_ylim(max(bottom, low - margin), min(top, high + margin))
    return handles


def add_bars(axes: Axes, lines: list[Line], bars: ErrorBars, letters_per_axis: int) -> list[Any]:
    handles = []
    for i, line in enumerate(lines):
        x = line.x.astype(float)
        if bars.ticks:  # Bars at the same tick would hide each other.
            x += 0.3 * (i - (len(lines) - 1) / 2) / len(lines) if bars.joined else np.linspace(-0.2, 0.2, len(x))
        errors = None if line.y.low is None else [line.y.value - line.y.low, line.y.high - line.y.value]
        options = line_style(line) if bars.joined else line_style(line) | {"linestyle": ""}
        drawn = axes.errorbar(x, line.y.value, errors, marker="o", markersize=3, elinewidth=0.8, **options)
        handles.append(drawn.lines[0])
    if bars.logarithmic:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    if bars.ticks:
        crowded = len(bars.ticks) * (max(map(len, bars.ticks)) + 1) > letters_per_axis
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


def compose(panels: list[Panel], x_label: str, y_label: str, style: Style, bars: ErrorBars | None) -> Figure:
    columns = column_count(len(panels), style.size)
    rows = math.ceil(len(panels) / columns)
    width, height = style.size or ((5, 3) if len(panels) == 1 else (PAGE_WIDTH, 0.9 + 1.6 * rows))
    names = {line.label: textwrap.fill(line.label, style.letters(width) - 6) for p in panels for line in p.lines}
    legend_columns = max(1, min(len(names), style.letters(width) // (max(map(len, names.values())) + 7)))
    legend_rows = math.ceil(sum(name.count("\n") + 1 for name in names.values()) / legend_columns)
    legend_height = 0 if style.size else style.font_size / 45 * max(legend_rows - 3, 0)
    figure = Figure((width, height + legend_height), dpi=style.dpi, layout="constrained")

    # The legend belongs to the outer figure, or it would lie on top of the label that the panels share.
    inner = figure.add_subfigure(figure.add_gridspec()[0])
    handles: dict[tuple[int, str], Any] = {}
    for index, panel in enumerate(panels, 1):
        axes = inner.add_subplot(rows, columns, index)
        letters_per_axis = style.letters(0.8 * width / columns)
        drawn = add_bars(axes, panel.lines, bars, letters_per_axis) if bars else add_bands(axes, panel.lines)
        handles |= {(line.number, names[line.label]): handle for line, handle in zip(panel.lines, drawn, strict=True)}
        axes.set_title(textwrap.fill(panel.title, letters_per_axis))
        if not bars and np.nanmax(panel.lines[0].x) >= 10_000:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    y_label = textwrap.fill(y_label, style.letters(0.7 * height))
    if len(panels) == 1:
        axes.set(xlabel=x_label, ylabel=y_label)
    else:
        inner.supxlabel(x_label)
        inner.supylabel(y_label)
    keys = sorted(handles)
    legend: dict[str, Any] = {"loc": "outside lower center", "ncols": legend_columns, "frameon": False, "borderpad": 0}
    figure.legend([handles[key] for key in keys], [name for _, name in keys], **legend)
    return figure


def font_families() -> list[str]:
    """The configured ones, then the fallbacks that are installed. Matplotlib would complain of each that is not."""
    installed = {font.name for font in font_manager.fontManager.ttflist if font.weight in (400, "normal")}
    return [*matplotlib.rcParams["font.family"], *(name for name in FALLBACK_FONTS if name in installed)]


def missing_glyphs(text: str, families: list[str]) -> set[str]:
    missing = {character for character in text if character.isprintable()}
    for family in families:
        font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family])))
        missing = {character for character in missing if not font.get_char_index(ord(character))}
    return missing


def draw_panels(
    panels: list[Panel], x_label: str, y_label: str, stem: Path, style: Style, bars: ErrorBars | None = None
) -> set[str]:
    """Write the figure in each format. Return the characters that none of its fonts has."""
    if not style.formats:
        return set()
    families = font_families()
    params = RC_PARAMS | {"font.size": style.font_size, "font.family": families, "lines.linewidth": style.font_size / 6}
    with matplotlib.rc_context(params), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The caller warns once, for all figures.
        figure = compose(panels, x_label, y_label, style, bars)
        for extension in style.formats:
            figure.savefig(f"{stem}.{extension}", metadata=METADATA[extension])
            figure.set_layout_engine("none")  # The layout takes most of the time, and is the same for all formats.
    texts = [x_label, y_label, *(bars.ticks if bars else [])]
    for panel in panels:
        texts += [panel.title, *(line.label for line in panel.lines)]
    return missing_glyphs("".join(texts), families)
