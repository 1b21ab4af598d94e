"""What the figures show."""

import csv

import imageio.v2 as imageio
import numpy as np
import pytest
from logs import add_run, write_events
from matplotlib.figure import Figure

from cleanrl_utils import plot
from cleanrl_utils.analysis.drawing import Line, Panel, Style, draw_panels
from cleanrl_utils.analysis.stats import Estimate
from cleanrl_utils.harness.errors import UserError


@pytest.fixture
def figures(tmp_path, monkeypatch):
    """Runs the plotter, and returns its figures by name, without rendering them."""

    def figures(*flags):
        found = {}
        monkeypatch.setattr(Figure, "savefig", lambda figure, path, **_: found.update({path: figure}))
        plot.main([str(tmp_path / "runs"), "--out", str(tmp_path), "--formats", "svg", *map(str, flags)])
        return {path.removeprefix(f"{tmp_path}/").removesuffix(".svg"): figure for path, figure in found.items()}

    return figures


def legend(figure):
    (only,) = figure.legends
    return [text.get_text() for text in only.get_texts()]


def faint_lines(figure):
    return [line for line in figure.axes[0].lines if (line.get_alpha() or 1) < 0.5]


def add_damaged_run(root, score, seed):
    """Its log lacks the steps from 39 to 81."""
    damaged = add_run(root, score, seed)
    (file,) = damaged.glob("events*")
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 3])
    write_events(damaged, [score] * 40, first_step=81, clock=2000.0)
    return damaged


def drawn(folder, unit="steps"):
    with open(folder / "curves.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["unit"] == unit]
    return np.array([[row[name] or "nan" for name in ("x", "mean", "low")] for row in rows], float).T


def test_each_figure_is_written_with_both_experiments_in_it(tmp_path):
    for env_id in "AB":
        add_run(tmp_path, 1, env_id=env_id), add_run(tmp_path, 2, env_id=env_id, gamma=0.9)
    plot.main([str(tmp_path / "runs"), "--out", str(tmp_path / "out")])
    for stem in ("A-steps", "A-time", "B-steps", "B-time", "profiles", "grid"):
        image = imageio.imread(tmp_path / f"out/{stem}.png")
        assert image.shape[:2] == ((250, 675) if stem == "grid" else (300, 500))
        assert all((image[..., :3] == colour).all(-1).any() for colour in ([0, 0x72, 0xB2], [0xD5, 0x5E, 0]))
        assert (tmp_path / f"out/{stem}.pdf").read_bytes().startswith(b"%PDF")
    assert (tmp_path / "out/sweep-gamma.png").exists()


def test_the_grid_has_every_environment_and_one_legend(tmp_path, figures):
    for env_id in "ABC":
        add_run(tmp_path, 1, env_id=env_id)
    add_run(tmp_path, 1, 2, "B"), add_run(tmp_path, 2, env_id="C", name="idea")
    grid = figures()["grid"]
    assert [axes.get_title() for axes in grid.axes] == ["A", "B", "C"]
    assert legend(grid) == ["idea, 1 seed: no interval", "ppo, 1 to 2 seeds"]


def test_sizes_and_labels_are_the_users(tmp_path, figures):
    add_run(tmp_path, 1), add_run(tmp_path, 1, env_id="B")
    sizes = ["--size", 3.25, 2, "--grid-size", 3, 4, "--dpi", 300, "--font-size", 7]
    found = figures(*sizes, "--x-label", "frames", "--y-label", "score", "--label", "ppo", "PPO", "--title", "A", "Ant")
    figure, (axes,) = found["A-steps"], found["A-steps"].axes
    assert (*figure.get_size_inches(), figure.dpi, axes.title.get_fontsize()) == (3.25, 2, 300, 7)
    assert (axes.get_xlabel(), axes.get_ylabel(), axes.get_title()) == ("frames", "score", "Ant")
    assert legend(figure) == ["PPO, 1 seed: no interval"]
    assert (*found["grid"].get_size_inches(), *found["grid"].axes[0].get_gridspec().get_geometry()) == (3, 4, 2, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--label dqn x", "--label dqn does not single out"),
        ("--label ppo idea", "same name"),
        ("--title B x", "none of"),
    ],
)
def test_a_label_for_nothing_is_refused(tmp_path, figures, flags, message):
    add_run(tmp_path, 1), add_run(tmp_path, 1, name="idea")
    with pytest.raises(UserError, match=message):
        figures(*flags.split())


def test_the_csv_holds_the_curve_as_it_is_drawn(tmp_path, figures):
    add_run(tmp_path, 1), add_run(tmp_path, 3, 2)
    (line,) = [line for line in figures("--smooth", 20)["A-steps"].axes[0].lines if not line.get_alpha()]
    x, mean, _ = drawn(tmp_path)
    np.testing.assert_array_equal([x, mean], line.get_data())
    assert np.interp([5, 20.5, 40], x, mean) == pytest.approx([0, 1, 2], abs=0.1)  # The jump is spread over 24 steps.


@pytest.mark.parametrize(("seeds", "levels"), [(1, []), (3, [1, 2, 3]), (5, [1, 2, 3, 4, 5]), (6, [])])
def test_two_to_five_seeds_are_each_drawn_faintly(tmp_path, figures, seeds, levels):
    add_run(tmp_path, 1, env_id="B")
    for seed in range(1, seeds + 1):
        add_run(tmp_path, seed, seed)
    found = figures()
    for name in ("A-steps", "A-time", "grid"):
        assert [line.get_ydata()[-1] for line in faint_lines(found[name])] == pytest.approx(levels)
        assert len(legend(found[name])) == 1


def test_a_seeds_curve_is_broken_where_its_log_has_a_gap(tmp_path, figures):
    add_run(tmp_path, 1), add_damaged_run(tmp_path, 4, 2)
    whole, broken = faint_lines(figures()["A-steps"])
    assert not np.isnan(whole.get_ydata()).any()
    assert list(broken.get_xdata()[np.isnan(broken.get_ydata())]) == [60]


def test_a_lost_part_of_one_log_is_named_and_leaves_the_curve_whole(tmp_path, figures, capsys):
    add_run(tmp_path, 1), add_run(tmp_path, 1, 2)
    damaged = add_damaged_run(tmp_path, 4, 3)
    figures()
    x, mean, _ = drawn(tmp_path)
    assert (x[0], x[-1]) == pytest.approx((1, 120), abs=1)
    assert np.interp([30, 60, 100], x, mean) == pytest.approx([2, 1, 2])
    assert f"Included {damaged}: its log has a gap from step 39 to 81" in capsys.readouterr().out


@pytest.mark.parametrize("stops", [(None, None, 50), (None, 40, 50)])
def test_seeds_that_stopped_early_neither_shorten_the_curve_nor_drop_out_of_it(tmp_path, figures, stops):
    for seed, (score, stop) in enumerate(zip([1, 1, 4], stops, strict=True)):
        add_run(tmp_path, score, seed, stop=stop)
    figures()
    x, mean, _ = drawn(tmp_path)
    assert x[-1] == pytest.approx(120, abs=1)
    assert np.interp([30, 80, 120], x, mean) == pytest.approx([2, 2, 2])


def test_a_sweep_has_a_line_with_intervals_for_each_value_of_the_other_flag(tmp_path, figures):
    for seed in (0, 1):
        for rate, score in [(0.001, 30), (1e-05, 10), (0.0001, 20)]:
            add_run(tmp_path, score + seed, seed, rate=rate), add_run(tmp_path, -score, seed, rate=rate, gamma=0.9)
    found = figures()
    (axes,) = found["sweep-rate"].axes
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["1e-05", "0.0001", "0.001"]
    assert legend(found["sweep-rate"]) == ["ppo (gamma=0.9)", "ppo (gamma=0.99)"]
    points, _, (bars,) = axes.containers[1].lines
    assert list(points.get_ydata()) == [10.5, 20.5, 30.5]
    assert bars.get_segments()[0][:, 1] == pytest.approx([10.5 - 6.353, 10.5 + 6.353], abs=1e-3)
    assert len(legend(found["sweep-gamma"])) == 3


def test_the_trials_of_a_search_are_loose_points_on_an_axis_of_numbers(tmp_path, figures):
    for i in range(10):
        add_run(tmp_path, i, rate=10.0**-i, gamma=i / 10)
    found = figures()
    assert [found[name].axes[0].get_xscale() for name in ("sweep-rate", "sweep-gamma")] == ["log", "linear"]
    assert [line.get_linestyle() for line in found["sweep-rate"].axes[0].lines] == ["None"]


def test_two_experiments_that_differ_in_two_flags_are_no_sweep(tmp_path, figures):
    add_run(tmp_path, 1, rate=0.1), add_run(tmp_path, 2, rate=0.2, gamma=0.9)
    assert not [name for name in figures() if name.startswith("sweep")]


def test_a_character_that_the_main_font_lacks_is_drawn_with_a_fallback(tmp_path, caplog):
    name = "\N{MATHEMATICAL SCRIPT CAPITAL A}\N{HIRAGANA LETTER NO}"  # Matplotlib's STIX has both.
    panels = [Panel(name, [Line(0, "a", np.arange(2), Estimate(np.arange(2)))])]
    assert not draw_panels(panels, "x", "y", tmp_path / "figure", Style(formats=("svg",)))
    assert "LastResort" not in (tmp_path / "figure.svg").read_text()  # the font of boxes
    assert not caplog.records


def test_a_character_that_no_font_has_is_named_once(tmp_path, capsys, recwarn):
    add_run(tmp_path, 1, name="\N{TANGUT COMPONENT-001}")
    plot.main([str(tmp_path / "runs"), "--out", str(tmp_path), "--formats", "svg"])
    assert capsys.readouterr().out.count("fonts lack \N{TANGUT COMPONENT-001}.") == 1
    assert not [warning for warning in recwarn if "Glyph" in str(warning.message)]
