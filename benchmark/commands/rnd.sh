# The full benchmark of PPO with RND.
set -e

python -m cleanrl_utils.benchmark --num-seeds 1 "$@" \
  --env-ids MontezumaRevenge-v5 \
  --command "python cleanrl/ppo_rnd_envpool.py"
