# The full benchmark of TD3.
set -e

python -m cleanrl_utils.benchmark --num-seeds 3 "$@" \
  --env-ids HalfCheetah-v4 Walker2d-v4 Hopper-v4 \
  --command "python cleanrl/td3_continuous_action.py"
