import shutil

import pytest
from toy_runs import Run, in_tmp_path  # noqa: F401


@pytest.fixture(scope="session")
def stopped_once(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("stopped")).stop_at(64)


@pytest.fixture
def stopped(stopped_once):
    """A run that was stopped halfway."""
    return Run(shutil.copytree(stopped_once, "run"))
