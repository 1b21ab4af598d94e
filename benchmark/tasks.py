"""What benchmark/speed.py times, and the goals."""

from typing import Any, NamedTuple

SIMULATORS = ["ale-py", "opencv-python-headless", "gymnasium[mujoco]"]
PEER_PACKAGES = {
    "sb3": ["stable-baselines3==2.9.*", "sb3-contrib==2.9.*", "torch==2.13.0", *SIMULATORS],
    "sbx": ["sbx-rl==0.28.*", "torch==2.13.0", *SIMULATORS],
    "rejax": ["rejax==0.1.3", "gymnax<1"],
    "torch": ["torch==2.13.0"],
}
RIVALS = ("sb3", "sbx", "torch")  # Rejax is shown but sets no ratio: it plays a JAX rewrite of the environment.


class Ours(NamedTuple):
    command: str  # a script in cleanrl/ with flags
    goal: float = 0  # the least ratio of speeds that we aim at
    versus: str = ""  # the program that the goal is relative to, if not the faster rival
    megabytes: int = 3000  # the most memory that we aim at


class Task(NamedTuple):
    title: str
    steps: int
    warm_up: int  # the steps that do not count towards steps/s
    ours: dict[str, Ours]
    peers: dict[str, str]  # name in PEER_PACKAGES -> script in peers/ with arguments


def script(name: str, flags: str = "", **goals: Any) -> dict[str, Ours]:
    return {f"{name}.py": Ours(f"{name}.py --eval-episodes 0 {flags}", **goals)}


def baselines(task: str, small: bool = False) -> dict[str, str]:
    """On a small network, PyTorch is faster with one thread."""
    sb3 = f"stable_baselines.py stable_baselines3 {task}" + " --threads 1" * small
    return {"sb3": sb3, "sbx": f"stable_baselines.py sbx {task}"}


def hopper(algorithm: str) -> Task:
    ours = script(f"{algorithm}_continuous_action", f"--env-id Hopper-v4 {EARLY}", goal=1.5, megabytes=1500)
    return Task(f"{algorithm.upper()}, Hopper-v4", 2_400, 1_200, ours, baselines(algorithm))


EARLY, XLA = "--learning-starts 1000", "ppo_atari_envpool_xla_jax"
TASKS = {
    "cartpole": Task(
        "PPO, CartPole-v1",
        500_000,
        50_000,
        {
            "ppo.py": Ours("ppo.py", 10, megabytes=1000),
            "ppo.py, Python environment": Ours("ppo.py --env-backend gymnasium", 3, megabytes=1000),
        },
        baselines("cartpole", small=True) | {"rejax": "rejax_ppo.py"},
    ),
    "halfcheetah": Task(
        "PPO, HalfCheetah-v4",
        12_288,
        4_096,
        script("ppo_continuous_action", goal=5, megabytes=1500),
        baselines("halfcheetah", small=True),
    ),
    "breakout": Task(
        "PPO, Breakout",
        5_120,
        2_048,
        script(XLA, goal=1.5, megabytes=2000)
        | script("ppo_atari", goal=1.2)
        | script("ppo_atari_envpool", goal=1.4)
        | script("ppo_atari_multigpu", goal=0.9, versus=f"{XLA}.py"),
        baselines("breakout"),
    ),
    "lstm": Task(
        "PPO with an LSTM, Breakout",
        5_120,
        2_048,
        script("ppo_atari_lstm", goal=1.3),
        {"sb3": "stable_baselines.py sb3_contrib lstm"},
    ),
    "impala": Task(
        "The IMPALA update",
        3_072,
        512,
        {"ppo_procgen.py's": Ours("../benchmark/impala_update.py", 1)},
        {"torch": "impala_torch.py"},
    ),
    "starpilot": Task("PPO, starpilot", 3_072, 1_024, script("ppo_procgen", "--num-steps 16"), {}),
    "dqn": Task(
        "DQN and C51, CartPole-v1",
        30_000,
        5_000,
        script("dqn", EARLY, goal=8, megabytes=1000)
        | {"dqn.py --num-steps 1000": Ours(f"dqn.py --eval-episodes 0 {EARLY} --num-steps 1000")}
        | script("c51", EARLY, goal=0.33, versus="dqn.py", megabytes=1000),
        baselines("dqn", small=True),
    ),
    "dqn_breakout": Task(
        "DQN, Breakout", 2_400, 1_200, script("dqn_atari", EARLY, goal=1.3, megabytes=9000), baselines("dqn_breakout")
    ),
} | {algorithm: hopper(algorithm) for algorithm in ("ddpg", "td3", "sac")}
