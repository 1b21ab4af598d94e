from functools import cache
from itertools import combinations

import pytest
from scripts import PATHS, ROOT, finish, start

from tools import sync

ORIGIN = "RATE = 1\n\n\n@cache\ndef f():\n    return 'new'\n\n\nf.defvjp(g)\n\n\nclass Args:\n    x = 1\n"
TARGET = "def f():\n    # a comment\n    return 'old'\n\n\nf.defvjp(h)\n\n\nclass Args:\n    x = 2\n\n\nRATE = 2\n"


def test_the_same_name_has_the_same_source_in_every_script(monkeypatch):
    monkeypatch.setattr(sync, "texts", cache(sync.texts))
    drift = {(a.name, b.name): names for a, b in combinations(PATHS, 2) if (names := sync.differences(a, b))}
    assert not drift, "run tools/sync.py on the script that is right, or say in the variant's docstring how it differs"


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("return -jnp.sum(nn.softmax", "return jnp.sum(nn.softmax", "Policy"),
        ("rollout.value[1:]", "rollout.value[:-1]", "iterate"),
        ("main(Args, train)", "main(Args, act)", "__main__"),
    ],
)
def test_a_planted_change_is_found(tmp_path, old, new, name):
    (tmp_path / "ppo.py").write_text((ROOT / "cleanrl/ppo.py").read_text().replace(old, new))
    found = sync.differences(ROOT / "cleanrl/ppo_atari.py", tmp_path / "ppo.py")
    assert list(map(sync.plain_name, found)) == [name]


def test_the_command_copies_shared_definitions_and_no_others(tmp_path):
    origin, target = tmp_path / "a.py", tmp_path / "b.py"
    origin.write_text(ORIGIN)
    target.write_text(TARGET)
    assert sync.differences(origin, target) == ["f", "f.defvjp", "RATE"]
    finish(start(ROOT / "tools/sync.py", origin, "f", cwd=tmp_path))
    assert sync.differences(origin, target) == ["f.defvjp", "RATE"]
    finish(start(ROOT / "tools/sync.py", origin, cwd=tmp_path))
    assert target.read_text() == ORIGIN.replace("RATE = 1\n\n\n", "").replace("x = 1", "x = 2") + "\n\nRATE = 1\n"
    assert "no shared definition named Args" in finish(start(ROOT / "tools/sync.py", origin, "Args", cwd=tmp_path), 2)
