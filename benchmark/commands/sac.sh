# The full benchmark of SAC.
set -e

python -m cleanrl_utils.benchmark --num-seeds 3 "$@" \
  --env-ids HalfCheetah-v4 Walker2d-v4 Hopper-v4 \
  --command "python cleanrl/sac_continuous_action.py"

python -m cleanrl_utils.benchmark --num-seeds 3 "$@" \
  --env-ids PongNoFrameskip-v4 BeamRiderNoFrameskip-v4 BreakoutNoFrameskip-v4 \
  --command "python cleanrl/sac_atari.py"
