# The full benchmark of C51.
set -e

python -m cleanrl_utils.benchmark --num-seeds 10 "$@" \
  --env-ids CartPole-v1 Acrobot-v1 MountainCar-v0 \
  --command "python cleanrl/c51.py"

# A few CartPole runs collapse: more seeds to count them, and a buffer that forgets nothing.
python -m cleanrl_utils.benchmark --start-seed 11 --num-seeds 10 "$@" \
  --env-ids CartPole-v1 \
  --command "python cleanrl/c51.py"

python -m cleanrl_utils.benchmark --num-seeds 10 "$@" \
  --env-ids CartPole-v1 \
  --command "python cleanrl/c51.py --buffer-size 500000 --exp-name c51_large_buffer"

python -m cleanrl_utils.benchmark --num-seeds 3 "$@" \
  --env-ids PongNoFrameskip-v4 BeamRiderNoFrameskip-v4 BreakoutNoFrameskip-v4 \
  --command "python cleanrl/c51_atari.py"
