"""What counts as a credential or a local path, and what does not. Every credential here is made up."""

import json
import re
import shlex
from pathlib import Path

import pytest
from scripts import PATHS, ROOT

from cleanrl_utils import standalone
from cleanrl_utils.harness.storage.redaction import private_lines, redact_command, redact_json

HUB_TOKEN = "hf_" + "madeup" * 5


@pytest.mark.parametrize(
    "flags",  # as JSON, with <> around each part that must go
    [
        '{"api_key": "<open sesame>"}',
        '{"authToken": "<sesame>", "PGPASSWORD": "<sesame>"}',
        '{"headers": {"X-Api-Key": "<sesame>"}}',
        '{"auth": ["<me>", "<sesame>"]}',
        '{"key": "<9f86d081>"}',
        f'{{"note": "use <{HUB_TOKEN}> here"}}',
        f'{{"id": "<{"aB3" * 12}>"}}',
        '{"url": "redis://me:<p@ss>@sim.invalid:1/a"}',
        '{"url": "https://sim.invalid/?a=1&token=<abc>&b=2"}',
        r'{"options": "{\"password\": \"<a b>\"}"}',
        r"""{"maps": ["</home/ann/Ann's maps/a.txt>", "<~/b>", "<../c>", "<C:\\Users\\d>"]}""",
        '{"db": "sqlite:///</home/ann/a.db>"}',
        '{"map": "file://</home/ann/a.txt>"}',
        '{"start": "sim --map=</home/ann/a.txt> -v"}',
        '{"</home/ann/a.txt>": 1}',
        '{"flags": {"init_from": "<runs/parent>"}}',
    ],
)
def test_credentials_and_local_paths_leave_the_flags(flags):
    places = set()
    assert redact_json(json.loads(re.sub("[<>]", "", flags)), places) == json.loads(re.sub("<.*?>", "REDACTED", flags))
    assert places
    assert "ann" not in str(places)


def test_a_number_keeps_its_type():
    assert redact_json({"password": 12345678}, set()) == {"password": 0}


def test_ordinary_values_stay():
    options = {"key_size": 3, "max_tokens": 5, "token": 2, "use_auth": True, "password": "", "scale": float("inf")}
    options |= {"obs_key": "robot0_eef_pos", "keys": ["camera_0_rgb", "ArrowUp", "W"], "pad_token": "<pad>"}
    options |= {"topic": "/camera/image", "url": "https://sim.invalid:80/home/a?level=3", "map": "maps/a.txt"}
    options |= {"run_dir": "left", "tokenizer": "gpt2", "commit": "9f86d081" * 5, "bypass": "yes", "separator": "/"}
    config = {
        "flags": {
            "log_info": ["is_success", "has_key", "token"],
            "init_from": "hf://team/CartPole-v1-ppo-seed1",
            "env_ids": ["ALE/Pong-v5", "minari/D4RL/door/human-v2", "playground/Go1JoystickRoughTerrain", "a.b:make"],
            "config": "hard",
            "env_kwargs": options,
        }
    }
    places = set()
    assert (redact_json(config, places), places) == (config, set())


@pytest.mark.parametrize(
    "line",
    [
        'API_TOKEN = "sesame"',
        "api_key: str | None = 'sesame \\' sesame'",
        'os.environ["WANDB_API_KEY"] = "sesame"',
        'token = os.getenv("SIM_TOKEN", "sesame")',
        'connect(host="sim", password="sesame", token=token)',
        'HEADERS = {"Authorization": "Bearer sesame"}',
        'URL = f"https://me:sesame@sim.invalid/{level}"',
        'KEY = """-----BEGIN RSA PRIVATE KEY-----\nsesame\n-----END RSA PRIVATE KEY-----"""',
        f"login()  # it's {HUB_TOKEN}sesame",
        "# the password: sesame1",
        'MAP = f"/home/open sesame/{level}.txt"',
        'MAP = r"C:\\Users\\sesame\\a.txt"',
        '"""Run it as: python /home/sesame/idea.py"""',
    ],
)
def test_their_line_is_found_in_code(line):
    assert private_lines(f"import os\n{line}\nhalf = a /tmp\n".encode()) == [2]


def test_a_dotted_name_with_underscores_is_no_credential():
    assert private_lines(b"# min(ways, key=self.tried.__getitem__)") == []


def test_our_own_code_has_none():
    standalone.main([str(ROOT / "cleanrl/ppo.py"), "--out", "alone.py"])
    paths = [*PATHS, *ROOT.glob("cleanrl_utils/harness/**/*.py"), Path("alone.py")]
    assert [path for path in paths if private_lines(path.read_bytes())] == []


@pytest.mark.parametrize(
    "command",
    [
        "env API_TOKEN='{} {}' SIM_KEY={} OMP_NUM_THREADS=1 python /home/ann/ppo.py",
        "python ppo.py --api-key {} --password={} --obs-key image --max-tokens 5 --use-auth --seed 1",
        """python ppo.py --env-kwargs '{"token": "{}", "size": 3}'""",
        "sh -c 'API_TOKEN={} python ppo.py'",
        "env DATABASE=postgres://me:{}@db.invalid python ppo.py",
    ],
)
def test_a_command_loses_its_credentials_and_nothing_else(command):
    expected = command.replace("{} {}", "{}").replace("{}", "REDACTED")
    assert redact_command(shlex.split(command.replace("{}", "sesame"))) == shlex.split(expected)
