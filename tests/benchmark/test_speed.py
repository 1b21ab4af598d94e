import csv

from benchmark import speed


def test_ratios_are_of_medians_against_the_faster_rival():
    speeds = {"ppo.py": [900, 100, 950], "sb3": [50], "sbx": [100], "rejax": [2000]}
    rows = [speed.Measurement("cartpole", k, "3", 1, x, 9000 / x, 500) for k, xs in speeds.items() for x in xs]
    assert speed.table("cartpole", rows).splitlines()[2] == (
        "| ppo.py | 3 | 900 (100 to 950) | 9.00 | 10.0 s | 500 MB | 10x, 1,000 MB: missed |"
    )


def test_a_goal_may_be_relative_to_another_of_our_scripts():
    rows = [speed.Measurement("dqn", k, "3", 1, x, 1, 500) for k, x in {"dqn.py": 90, "c51.py": 29, "sb3": 1}.items()]
    assert speed.table("dqn", rows).splitlines()[3].endswith("0.33x dqn.py, 1,000 MB: missed |")


def test_it_measures_our_scripts(tmp_path):
    speed.main(speed.Args(tasks=("cartpole",), repeats=1, scale=0.11, peers=(), out=tmp_path / "speed.csv"))
    rows = list(csv.DictReader((tmp_path / "speed.csv").read_text().splitlines()))
    assert [row["program"] for row in rows] == list(speed.TASKS["cartpole"].ours)
    assert all(float(row[column]) > 0 for row in rows for column in ("steps_per_second", "seconds", "megabytes"))
