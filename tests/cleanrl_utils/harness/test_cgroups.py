from cleanrl_utils.harness.system.ram import cgroup_limits


def test_the_limits_of_enclosing_cgroups_count(tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "job/memory.max").write_text("4000\n")
    (tmp_path / "membership").write_text("0::/job/step\n")
    assert cgroup_limits(tmp_path, tmp_path / "membership") == [4000]
