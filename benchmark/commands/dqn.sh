# The full benchmark of the DQN scripts.
set -e

python -m cleanrl_utils.benchmark --num-seeds 10 "$@" \
  --env-ids CartPole-v1 Acrobot-v1 MountainCar-v0 \
  --command "python cleanrl/dqn.py"

python -m cleanrl_utils.benchmark --num-seeds 3 "$@" \
  --env-ids PongNoFrameskip-v4 BeamRiderNoFrameskip-v4 BreakoutNoFrameskip-v4 \
  --command "python cleanrl/dqn_atari.py"
