import shutil

import pytest
from scripts import ROOT, finish, start

from tools import sync

ORIGIN = "RATE = 1\n\n\n@cache\ndef f():\n    return 'new'\n\n\nf.defvjp(g)\n\n\nclass Args:\n    x = 1\n"
TARGET = "def f():\n    # a comment\n    return 'old'\n\n\nf.defvjp(h)\n\n\nclass Args:\n    x = 2\n\n\nRATE = 2\n"


def test_the_same_name_has_the_same_source_in_every_script_except_as_the_table_says():
    assert sync.problems(ROOT / "cleanrl", sync.read_variants()) == [], "see tools/sync.py and tools/variants.toml"


@pytest.mark.parametrize(
    "old, new, name",
    [
        ("return -jnp.sum(nn.softmax", "return jnp.sum(nn.softmax", "Policy"),
        ("rollout.value[1:]", "rollout.value[:-1]", "iterate"),
        ('"""Play a rollout, estimate', '"""Collect a rollout, estimate', "iterate"),
        ("main(Args, train)", "main(Args, act)", "__main__"),
    ],
)
def test_a_planted_change_is_found(tmp_path, old, new, name):
    (tmp_path / "ppo.py").write_text((ROOT / "cleanrl/ppo.py").read_text().replace(old, new))
    assert sync.differences(ROOT / "cleanrl/ppo_atari.py", tmp_path / "ppo.py", sync.read_variants()) == [name]


@pytest.mark.parametrize(
    "variants, expected",
    [
        ({"X": [["c"]]}, []),
        ({}, ["X differs between a and c: sync it, or list the variant"]),
        ({"X": [["b"], ["c"]]}, ["X is the same in a and b, but is listed as two variants"]),
        ({"X": [["c", "gone"]]}, ["X is listed for gone, which does not define it"]),
        ({"X": [["c", "d"]]}, ["X is listed for d, which does not define it"]),
        ({"X": [["c"], ["c"]]}, ["X is listed twice for c"]),
        ({"X": [["c"]], "Y": [["d"]]}, ["Y is listed, but has no two variants"]),
        ({"X": [["c"]], "Z": []}, ["Z is listed, but has no two variants"]),
    ],
)
def test_the_table_must_list_the_variants_and_nothing_else(tmp_path, variants, expected):
    for script, source in {"a": "X = 1", "b": "X = 1", "c": "X = 2", "d": "Y = 1"}.items():
        (tmp_path / f"{script}.py").write_text(source)
    assert sync.problems(tmp_path, variants) == expected


def test_drift_within_a_listed_variant_is_found(tmp_path):
    for value, script in enumerate("abc"):
        (tmp_path / f"{script}.py").write_text(f"X = {value}")
    assert sync.problems(tmp_path, {"X": [["b", "c"]]}) == ["X differs between b and c: sync it, or list the variant"]


def test_the_command_copies_shared_definitions_and_no_others(tmp_path):
    origin, target = tmp_path / "a.py", tmp_path / "b.py"
    origin.write_text(ORIGIN)
    target.write_text(TARGET)
    assert sync.differences(origin, target, {}) == ["f", "f.defvjp", "RATE"]
    finish(start(ROOT / "tools/sync.py", origin, "f", cwd=tmp_path))
    assert sync.differences(origin, target, {}) == ["f.defvjp", "RATE"]
    finish(start(ROOT / "tools/sync.py", origin, cwd=tmp_path))
    assert target.read_text() == ORIGIN.replace("RATE = 1\n\n\n", "").replace("x = 1", "x = 2") + "\n\nRATE = 1\n"
    assert "no shared definition named Args" in finish(start(ROOT / "tools/sync.py", origin, "Args", cwd=tmp_path), 1)


def test_a_copy_leaves_other_variants_alone(tmp_path, capsys):
    for script in ("ppo", "ppo_atari", "ppo_masked"):
        shutil.copy(ROOT / f"cleanrl/{script}.py", tmp_path)
    origin = tmp_path / "ppo.py"
    origin.write_text(origin.read_text().replace("self.logits + noise", "noise + self.logits"))
    sync.main(origin)
    assert capsys.readouterr().out == f"{tmp_path / 'ppo_atari.py'}: Policy\n"
