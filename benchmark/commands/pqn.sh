# The full benchmark of PQN.
set -e

python -m cleanrl_utils.benchmark --num-seeds 10 "$@" \
  --env-ids CartPole-v1 Acrobot-v1 \
  --command "python cleanrl/pqn.py"

python -m cleanrl_utils.benchmark --num-seeds 3 "$@" \
  --env-ids Pong-v5 BeamRider-v5 Breakout-v5 \
  --command "python cleanrl/pqn_atari_envpool.py"
