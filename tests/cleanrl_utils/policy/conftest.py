from toy_runs import in_tmp_path  # noqa: F401
