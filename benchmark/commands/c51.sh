# The full benchmark of C51.
set -e

python -m cleanrl_utils.benchmark --num-seeds 10 "$@" \
  --env-ids CartPole-v1 Acrobot-v1 MountainCar-v0 \
  --command "python cleanrl/c51.py"
