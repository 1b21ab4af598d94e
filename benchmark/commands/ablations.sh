# The two ablations. Their baselines are the same runs as in ppo.sh, and are not repeated if they exist.
set -e

mkdir -p runs
patch --output runs/ppo_no_bootstrap.py cleanrl/ppo.py benchmark/no_bootstrap.patch
patch --output runs/ppo_continuous_action_no_bootstrap.py cleanrl/ppo_continuous_action.py benchmark/no_bootstrap.patch

python -m cleanrl_utils.benchmark --num-seeds 10 "$@" \
  --env-ids CartPole-v1 Acrobot-v1 \
  --command "python cleanrl/ppo.py" \
    "python cleanrl/ppo.py --no-clip-vloss --exp-name ppo_unclipped" \
    "python runs/ppo_no_bootstrap.py"

python -m cleanrl_utils.benchmark --num-seeds 10 "$@" \
  --env-ids HalfCheetah-v4 Walker2d-v4 Hopper-v4 \
  --command "python cleanrl/ppo_continuous_action.py" \
    "python cleanrl/ppo_continuous_action.py --no-clip-vloss --exp-name ppo_continuous_action_unclipped" \
    "python runs/ppo_continuous_action_no_bootstrap.py"
