# The full benchmark of PQN.
set -e

python -m cleanrl_utils.benchmark --num-seeds 10 "$@" \
  --env-ids CartPole-v1 Acrobot-v1 \
  --command "python cleanrl/pqn.py"

python -m cleanrl_utils.benchmark --num-seeds 3 "$@" \
  --env-ids Pong-v5 BeamRider-v5 Breakout-v5 \
  --command "python cleanrl/pqn_atari_envpool.py" "python cleanrl/pqn_atari_envpool_lstm.py"

python -m benchmark.image_cue --num-seeds 5 --total-timesteps 30720 --eval-episodes 200 --exp-name pqn_lstm_cue
