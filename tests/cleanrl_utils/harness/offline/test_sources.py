"""Where a data set comes from, and what it may make us run."""

import json
import shutil

import gymnasium as gym
import minari
import pytest
import recorded
from launches import tool
from scripts import finish, quick

from cleanrl import bc
from cleanrl_utils.harness.datasets import DatasetEnvs
from cleanrl_utils.harness.errors import UserError
from cleanrl_utils.harness.offline.catalogue import TASK_FLAGS, fetch

pytestmark = pytest.mark.usefixtures("minari_folder")


class Remote:
    """A stand-in for Minari's server, which serves a folder."""

    def __init__(self, folder):
        self.folder = folder
        self.downloads = 0
        self.breaks_off = False

    def list_datasets(self, prefix):
        return [name for name in ["published-v0"] if name.startswith(prefix)]

    def get_dataset_metadata(self, name):
        return json.loads((self.folder / name / "data/metadata.json").read_text())

    def download_dataset(self, name, root):
        self.downloads += 1
        lost = shutil.ignore_patterns("*.hdf5") if self.breaks_off else None
        shutil.copytree(self.folder / name, root / name, ignore=lost, dirs_exist_ok=True)
        if self.breaks_off:
            raise ConnectionError("the line broke")


@pytest.fixture
def remote(tmp_path, minari_folder, monkeypatch):
    recorded.write([recorded.episode()], "published-v0")
    shutil.move(minari_folder / "published-v0", tmp_path / "remote/published-v0")
    remote = Remote(tmp_path / "remote")
    monkeypatch.setattr(minari.storage.hosting, "get_cloud_storage", lambda **_: remote)
    return remote


def test_a_published_data_set_is_downloaded_once_and_again_if_that_broke_off(remote):
    remote.breaks_off = True
    with pytest.raises(UserError, match="cannot be downloaded: the line broke"):
        fetch("minari/published-v0")
    remote.breaks_off = False
    for _ in range(2):
        assert (fetch("minari/published-v0") / "data/main_data.hdf5").exists()
    assert remote.downloads == 2


def test_a_misspelt_name_gets_those_that_are_here_and_stays_free(remote):
    recorded.write([recorded.episode()])
    with pytest.raises(UserError, match=r"mine has no whole date-v0, .*\nThe data sets here: mine/data-v0$"):
        fetch("minari/mine/date-v0")
    assert fetch(recorded.write([recorded.episode()], "mine/date-v0")).exists()


def with_metadata(minari_folder, change):
    env = gym.wrappers.ClipReward(gym.make("Pendulum-v1", max_episode_steps=3), -0.001, 0)
    env_id = recorded.write(recorded.random_play(env, 1), env=env)
    path = minari_folder / "mine/data-v0/data/metadata.json"
    metadata = json.loads(path.read_text())
    metadata["env_spec"] = json.loads(metadata["env_spec"])
    change(metadata)
    path.write_text(json.dumps(metadata | {"env_spec": json.dumps(metadata["env_spec"])}))
    return env_id


def test_the_environment_has_its_wrappers_and_no_window_and_may_be_of_an_earlier_gymnasium(minari_folder, tmp_path):
    old = {"autoreset": False, "kwargs": {"render_mode": "human"}}
    env_id = with_metadata(minari_folder, lambda metadata: metadata.update(env_spec=old | metadata["env_spec"] | old))
    envs = DatasetEnvs(quick(bc, tmp_path, env_id=env_id, eval_episodes=1), [1])
    assert (envs.get_attr("render_mode"), envs.simulator.time_limit) == ([None], 3)
    assert envs.step(None, envs.high[None])[1].reward == pytest.approx([-0.001])


@pytest.mark.parametrize("place", ["entry_point", "wrapper", "no spaces", "our wrapper", "our function"])
def test_a_data_set_cannot_call_a_function_of_a_library(place, minari_folder, tmp_path):
    call = {"entry_point": "os:mkdir", "kwargs": {"path": str(tmp_path / "made")}}

    def change(metadata):
        if place == "wrapper":
            metadata["env_spec"]["additional_wrappers"][0].update(call)
        elif place == "our wrapper":
            metadata[TASK_FLAGS] = {"env_id": "Pendulum-v1", "env_wrappers": ["os:mkdir"]}
        elif place == "our function":
            metadata[TASK_FLAGS] = {"env_id": "os:mkdir", "env_backend": "jax", "env_kwargs": call["kwargs"]}
        else:
            metadata["env_spec"].update(call)
        if place == "no spaces":
            del metadata["action_space"]

    env_id = with_metadata(minari_folder, change)
    with pytest.raises(UserError, match="names os:mkdir, which is neither an environment"):
        DatasetEnvs(quick(bc, tmp_path, env_id=env_id, eval_episodes=int(place != "no spaces")), [1])
    assert not (tmp_path / "made").exists()


def test_nor_can_it_in_a_replay_of_a_run_that_never_opened_it(minari_folder, tmp_path):
    call = {"entry_point": "os:mkdir", "kwargs": {"path": str(tmp_path / "made")}}
    env_id = with_metadata(minari_folder, lambda metadata: metadata["env_spec"].update(call))
    bc.train(quick(bc, tmp_path / "run", env_id=env_id))
    assert "names os:mkdir" in finish(tool("enjoy", "run", cwd=tmp_path), status=1)
    assert not (tmp_path / "made").exists()


def test_a_wrapper_whose_arguments_were_not_recorded_is_named(minari_folder, tmp_path):
    env_id = with_metadata(minari_folder, lambda data: data["env_spec"]["additional_wrappers"][0].update(kwargs=None))
    with pytest.raises(UserError, match="the arguments of the wrapper ClipReward were not recorded"):
        DatasetEnvs(quick(bc, tmp_path, env_id=env_id, eval_episodes=1), [1])


def test_a_missing_environment_is_named_and_is_not_needed_without_evaluations(minari_folder, tmp_path):
    env_id = with_metadata(minari_folder, lambda metadata: metadata["env_spec"].update(entry_point="absent.envs:Env"))
    with pytest.raises(UserError, match=r"needs absent\.envs:Env, .* --eval-episodes 0"):
        DatasetEnvs(quick(bc, tmp_path, env_id=env_id, eval_episodes=1), [1])
    assert DatasetEnvs(quick(bc, tmp_path, env_id=env_id), [1]).first_obs.shape == (1, 3)


def test_an_environment_with_other_bounds_than_the_data_is_refused(tmp_path):
    env = gym.make("Pendulum-v1", max_episode_steps=3)
    env_id = recorded.write(recorded.random_play(env, 1), env=env, action_space=gym.spaces.Box(-3, 3, (1,)))
    with pytest.raises(UserError, match=r"actions of Box\(-2.*where the data have Box\(-3"):
        DatasetEnvs(quick(bc, tmp_path, env_id=env_id, eval_episodes=1), [1])
