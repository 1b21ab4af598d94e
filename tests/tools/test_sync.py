import inspect
from functools import cache
from itertools import combinations

from scripts import PATHS, ROOT, SCRIPTS, finish, name, start

from cleanrl import ppo
from tools import sync

ORIGIN = "RATE = 1\n\n\n@cache\ndef f():\n    return 'new'\n\n\ndef train():\n    return 1\n"
TARGET = "def f():\n    # a comment\n    return 'old'\n\n\ndef train():\n    return 2\n\n\nRATE = 2\n"


def test_only_three_scripts_evaluate_in_a_way_of_their_own():
    usual = inspect.getsource(ppo.evaluate)
    own = {name(script) for script in SCRIPTS if inspect.getsource(script.evaluate) != usual}
    assert own == {"ppo_atari_envpool", "ppo_atari_lstm", "ppo_pettingzoo_ma_atari"}


def test_the_same_name_has_the_same_source_in_every_script(monkeypatch):
    monkeypatch.setattr(sync, "texts", cache(sync.texts))
    drift = {(a.name, b.name): names for a, b in combinations(PATHS, 2) if (names := sync.differences(a, b))}
    assert not drift, "run tools/sync.py on the script that is right, or rename the variant"
    assert {"gae", "Run", "__main__"} <= set(sync.texts(ROOT / "cleanrl/ppo.py"))


def test_the_command_copies_shared_definitions_and_no_others(tmp_path):
    origin, target = tmp_path / "a.py", tmp_path / "b.py"
    origin.write_text(ORIGIN)
    target.write_text(TARGET)
    assert sync.differences(origin, target) == ["f", "RATE"]
    finish(start(ROOT / "tools/sync.py", origin, "f", cwd=tmp_path))
    assert sync.differences(origin, target) == ["RATE"]
    finish(start(ROOT / "tools/sync.py", origin, cwd=tmp_path))
    assert target.read_text() == "@cache\ndef f():\n    return 'new'\n\n\ndef train():\n    return 2\n\n\nRATE = 1\n"
    assert "no shared definition named train" in finish(start(ROOT / "tools/sync.py", origin, "train", cwd=tmp_path), 2)
