# The full benchmark of Rainbow.
set -e

python -m cleanrl_utils.benchmark --num-seeds 3 "$@" \
  --env-ids AlienNoFrameskip-v4 SpaceInvadersNoFrameskip-v4 MsPacmanNoFrameskip-v4 \
  --command "python cleanrl/rainbow_atari.py"
